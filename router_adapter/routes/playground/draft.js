// Says which draft is in use, how it has done, and what the server learns.

import { drawChart } from "./chart.js";
import { formatBytes } from "./picture.js";

const $ = (selector) => document.querySelector(selector);
const STATES = {
  waiting: "is waiting for more traffic",
  training: "is training",
  paused: "is paused until the server is idle",
  stopped: "has stopped",
};

let points = [];

// `info` is the server's /info.
export function showDraft(info) {
  setText("#draft", draftLabel(info));
  $("#lookup").hidden = info.draft !== "lookup";
  $("#advice").hidden = Boolean(info.learning);
  $("#storing").hidden = !info.learning;
  setText("#swaps", swapsLabel(info));
  setText("#learning", info.learning ? learningLabel(info.learning) : "");
  const history = info.draft_history;
  $("#history").hidden = !history.length || !(info.speculate || info.learning || info.draft_swaps);
  if (JSON.stringify(history) !== JSON.stringify(points)) drawChart($("#chart"), points = history);
}

// Writing the same text again would drop the visitor's selection.
function setText(selector, text) {
  if ($(selector).textContent !== text) $(selector).textContent = text;
}

function count(number, one, many = `${one}s`) {
  return `${number.toLocaleString("en")} ${number === 1 ? one : many}`;
}

function draftLabel({ speculate, draft }) {
  if (!speculate) return "Speculation is off, so both answers are plain";
  const size = `up to ${count(speculate, "guess", "guesses")} a step`;
  if (draft === "lookup") return `No draft, so lookup makes ${size}`;
  return `Draft: ${draft ?? "unnamed"}, ${size}`;  // an older shard gives no name
}

function swapsLabel({ draft_swaps: swaps, draft_refusals: refusals }) {
  const sentences = [];
  if (swaps) sentences.push(`A dashed line marks a new draft: ${count(swaps, "swap")} so far.`);
  if (refusals) sentences.push(`${count(refusals, "draft was", "drafts were")} refused; the log says why.`);
  return sentences.join(" ");
}

function learningLabel(learning) {
  const stored = `${count(learning.stored_answers, "answer")} (${formatBytes(learning.stored_bytes)})`;
  const learnt = learning.learnt_tokens
    ? `Its draft has learnt from ${count(learning.learnt_tokens, "token")}, and makes ` +
      `${learning.held_out_tokens_per_step.toFixed(2)} a step on held-out traffic.`
    : "It has no draft yet.";
  return `The learner ${STATES[learning.state] ?? learning.state}, with ${stored} stored. ${learnt}`;
}

new ResizeObserver(() => drawChart($("#chart"), points)).observe($("#chart"));
