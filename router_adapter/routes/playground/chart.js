// Draws τ over time: a line for each draft, and a mark where one took over from another.

const MARGIN = { left: 32, right: 8, top: 8, bottom: 22 };

// `points` are those of /info's `draft_history`. They are spaced evenly, since idle hours would
// otherwise take all the room.
export function drawChart(svg, points) {
  const { width, height } = svg.getBoundingClientRect();
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
  const measured = points.filter((point) => point.steps);
  const most = Math.max(2, ...measured.map((point) => Math.ceil(point.tokens_per_step)));
  const x = (index) => left + (right - left) * (index + 0.5) / points.length;
  const y = (tau) => bottom - (bottom - top) * (tau - 1) / (most - 1);
  const add = (...parts) => svg.appendChild(shape(...parts));

  svg.replaceChildren();
  for (const tau of [1, (1 + most) / 2, most]) {
    add("line", { class: "grid", x1: left, x2: right, y1: y(tau), y2: y(tau) });
    add("text", { x: left - 6, y: y(tau) + 4, "text-anchor": "end" }, tau.toFixed(1));
  }
  let corners = [];
  points.forEach((point, index) => {
    if (index && point.swaps !== points[index - 1].swaps) {
      const at = x(index - 0.5);
      add("line", { class: "swap", x1: at, x2: at, y1: top, y2: bottom })
        .append(shape("title", {}, `Swapped to ${point.draft}`));
    }
    if (point.steps) {
      const [cx, cy] = [x(index), y(point.tokens_per_step)];
      corners.push(`${cx},${cy}`);
      add("circle", { cx, cy, r: points.length > 40 ? 2 : 3.5 }).append(shape("title", {}, describe(point)));
    }
    if (point.swaps !== points[index + 1]?.swaps) {
      svg.prepend(shape("polyline", { points: corners.join(" ") }));
      corners = [];
    }
  });
  const base = height - 4;
  if (!measured.length) {
    add("text", { x: left, y: base }, "No traffic yet");
    svg.ariaLabel = "No traffic yet";
    return;
  }
  const latest = measured.at(-1);
  if (points.length > 1) add("text", { x: left, y: base }, formatTime(points[0].time));
  const summary = `${latest.tokens_per_step.toFixed(2)} at ${formatTime(latest.time)}`;
  add("text", { x: right, y: base, "text-anchor": "end" }, summary);
  svg.ariaLabel = `Tokens a step over time. Latest: ${describe(latest)}`;
}

function shape(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

function describe({ tokens_per_step: tau, steps, draft, learnt_tokens: learnt, time }) {
  const facts = [`${tau.toFixed(2)} over ${steps.toLocaleString("en")} steps`, formatTime(time), draft];
  if (learnt) facts.push(`learnt from ${learnt.toLocaleString("en")} tokens`);
  return facts.join(", ");
}

function formatTime(seconds) {
  const date = new Date(seconds * 1000);
  const day = date.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  return date.toLocaleString([], { ...day, hour: "numeric", minute: "2-digit" });
}
