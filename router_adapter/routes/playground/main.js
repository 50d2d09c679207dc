// The form: its picture or video, its question, and the two answers to it.

import { clearAnswer, showAnswer } from "./answer.js";
import { showDraft } from "./draft.js";
import { formatBytes, readMedium } from "./picture.js";
import { checkPicture, getInfo, getSample, streamChat } from "./server.js";

const $ = (selector) => document.querySelector(selector);
const apiKey = () => $("#key").value.trim();
const takesPictures = () => info.model_pipeline_tag !== "text-generation";
const takesVideos = () => Boolean(info?.takes_videos);
const mediumName = () => takesVideos() ? "picture or video" : "picture";
const PICTURE_TYPES = $("#file").accept;
const REFRESH_MS = 2000;

let info = null;  // the server's /info
let picture = null;  // { uri, isVideo, blob, name, isSample }
let picking = null;  // the promise of the latest file to be read
let running = null;  // the AbortController of the question under way

function say(text, isError = false) {
  $("#status").textContent = text;
  $("#status").classList.toggle("error", isError);
  if (isError) $("#status").scrollIntoView({ block: "nearest" });  // a phone has it out of sight
}

function sayError(error) {
  say(error.message, true);
  if (error.status === 401) {
    $("#key-field").hidden = false;
    $("#key").focus();
    $("#key").select();
  }
}

async function loadInfo(signal) {
  info = await getInfo(signal);
  $("#model").textContent = `Model: ${info.model_id}`;
  showDraft(info);
  $("#picture-box").hidden = !takesPictures();
  if (!takesPictures()) $("#question").defaultValue = "Explain how tides work.";
  $("#file").accept = PICTURE_TYPES + (takesVideos() ? ",video/*,.mkv" : "");
  $("#file").ariaLabel = `Choose a ${mediumName()}`;
  if (!picture) showInvitation();
}

// The draft can change while the page is open. Not during a question, whose answers are timed.
async function refreshDraft() {
  try {
    if (info && !running && !document.hidden) showDraft(await getInfo());
  } catch {
    // The next question will say why.
  }
  setTimeout(refreshDraft, REFRESH_MS);
}

// The picture or video

function showInvitation() {
  $("#hint").textContent = `Drop, paste or choose a ${mediumName()}`;
}

function showClip(blob) {
  const clip = $("#clip");
  URL.revokeObjectURL(clip.src);
  clip.removeAttribute("src");
  if (blob) clip.src = URL.createObjectURL(blob);
  clip.load();  // also stops the old one
  clip.hidden = !blob;
}

function setPicture(chosen) {
  running?.abort();
  setRunning(null);
  clearAnswers();
  say("");
  picture = chosen;
  const hadFocus = document.activeElement.matches("#sample, #remove");
  if (picture && !picture.isVideo) $("#preview").src = picture.uri;
  $("#preview").hidden = !picture || picture.isVideo;
  showClip(picture?.isVideo ? picture.blob : null);
  showInvitation();
  $("#hint").hidden = $("#sample").hidden = Boolean(picture);
  $("#remove").hidden = !picture;
  const kind = picture?.isVideo ? "video" : "picture";
  $("#remove").textContent = `Remove the ${kind}`;
  if (takesVideos()) $("#question").defaultValue = `Describe this ${kind} in detail.`;
  $("#credit").hidden = !picture?.isSample;
  if (hadFocus) $(picture ? "#ask" : "#sample").focus();  // its button has just been hidden
}

async function read(source) {
  const file = await source;
  if (!info) await loadInfo();
  if (!takesPictures()) throw new Error("This model reads text only, so it takes no picture.");
  return { ...(await readMedium(file, info)), name: file.name };
}

// `source` is a file, or the promise of one. Until it is read, the old picture stays.
async function pick(source, isSample = false) {
  const mine = picking = read(source);
  try {
    const chosen = { ...(await mine), isSample };
    if (picking !== mine) return;
    setPicture(chosen);
    await confirmPicture(chosen);
  } catch (error) {
    if (picking === mine) sayError(error);
  }
}

async function confirmPicture(chosen) {
  try {
    await checkPicture(chosen.uri, apiKey());
  } catch (error) {
    if (picture !== chosen) return;
    const fault = error.message.match(/: (?:image|video) 1 (.*)/s)?.[1];
    if (fault) {
      setPicture(null);
      say(`“${chosen.name}” ${fault}`, true);
    } else if (!running) {
      sayError(error);  // the picture may be sound, so it stays
    }
  }
}

function showNoPreview({ target }) {
  if (!picture || target.hidden) return;
  target.hidden = true;
  $("#hint").hidden = false;
  $("#hint").textContent = `“${picture.name}” is chosen. This browser cannot show it.`;
}

$("#preview").onerror = $("#clip").onerror = showNoPreview;
$("#clip").onloadedmetadata = (event) => {
  if (!event.target.videoWidth) showNoPreview(event);  // it knows the sound's codec alone
};
$("#file").onchange = (event) => {
  const [file] = event.target.files;
  event.target.value = "";  // or choosing the same file again would be no change
  if (file) pick(file);
};
// These two take each other's place, so the second click of a double click would undo the first.
$("#sample").onclick = (event) => {
  if (event.detail < 2) pick(getSample(), true);
};
$("#remove").onclick = (event) => {
  if (event.detail < 2) setPicture(null);
};
document.onpaste = ({ clipboardData }) => {
  // Word processors copy a picture of the text along with the text.
  const isTyping = document.activeElement.matches("textarea, #key");
  const isText = isTyping && clipboardData.types.includes("text/plain");
  if (clipboardData.files.length && !isText) pick(clipboardData.files[0]);
};
document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  $("#drop").classList.add("over");
};
document.ondragleave = () => $("#drop").classList.remove("over");
document.ondrop = (event) => {
  $("#drop").classList.remove("over");
  const { files } = event.dataTransfer;
  if (!files.length) return;
  event.preventDefault();
  if (files.length > 1) say(`Drop one ${mediumName()} at a time.`, true);
  else pick(files[0]);
};

// The question

function clearAnswers() {
  document.querySelectorAll("section").forEach(clearAnswer);
}

// A button that is really disabled would lose the keyboard's focus.
function setRunning(controller) {
  running = controller;
  $("#ask").setAttribute("aria-disabled", Boolean(running));
  $("#stop").setAttribute("aria-disabled", !running);
}

function chatRequest() {
  const question = $("#question");
  const content = [{ type: "text", text: question.value }];
  if (takesPictures() && picture) {
    const type = picture.isVideo ? "video_url" : "image_url";
    content.unshift({ type, [type]: { url: picture.uri } });
  } else if (takesPictures() && question.value === question.defaultValue) {
    throw new Error(`Choose a ${mediumName()} first, or ask something that needs none.`);
  }
  return {
    messages: [{ role: "user", content }],
    max_tokens: $("#tokens").valueAsNumber,
    temperature: $("#temperature").valueAsNumber,
    seed: Math.floor(Math.random() * 2 ** 32),  // one for both answers
    logprobs: true,  // they say which tokens were drafted
    store: !$("#no-store").checked,
    stream: true,
    stream_options: { include_usage: true },
  };
}

function answer(panel, request, signal) {
  const body = new Blob([JSON.stringify(request)]);
  // The server would hang up during the upload, which a browser cannot tell from its being gone.
  if (body.size > info.payload_limit) {
    throw new Error(
      `The request is too large: it has ${formatBytes(body.size)}, and this server takes up to ` +
      `${formatBytes(info.payload_limit)} (--payload-limit).`,
    );
  }
  return showAnswer(panel, streamChat(body, apiKey(), signal), signal);
}

async function compare(signal) {
  say("Asking for the plain answer…");
  const wasWarned = !$("#storing").hidden;
  await loadInfo(signal);  // the server may have been restarted with another model
  if (info.learning && !wasWarned && !$("#no-store").checked) {
    throw new Error("This server stores prompts, as the notice above says. Ask again to go on.");
  }
  const request = chatRequest();
  clearAnswers();
  const plain = await answer($("#plain"), { ...request, speculate: 0 }, signal);
  say("Asking for the speculative answer…");
  const fast = await answer($("#speculative"), request, signal);
  if (plain.text !== fast.text) {
    say("The answers differ. Except on the cpu backend, rounding can flip a near-tie.", true);
  } else if (!info.speculate) {
    say("The same answer, both times plain.");
  } else if (plain.speed && fast.speed) {
    say(`The same answer, at ${(fast.speed / plain.speed).toFixed(2)} times the speed.`);
  } else {
    say("The same answer. It was too short to time, so ask for a longer one to compare speeds.");
  }
}

function stop() {
  if (!running) return;
  running.abort();
  setRunning(null);
  say("Stopped.");
}

$("#form").onsubmit = async (event) => {
  event.preventDefault();
  await Promise.allSettled([picking]);
  if (running) return;
  const mine = new AbortController();
  setRunning(mine);
  $("#status").scrollIntoView({ block: "nearest" });
  try {
    await compare(mine.signal);
  } catch (error) {
    if (!mine.signal.aborted) sayError(error);
  }
  if (running === mine) setRunning(null);
};
$("#stop").onclick = stop;
document.onkeydown = (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") stop();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("#form").requestSubmit();
};

setPicture(null);
loadInfo().catch(sayError);
setTimeout(refreshDraft, REFRESH_MS);
