// Shows one streamed answer in its panel, and times it.

// Below either, the jitter of delivery would be much of the figure.
const FEWEST_TIMED_TOKENS = 8;
const FEWEST_TIMED_SECONDS = 0.05;

export function clearAnswer(panel) {
  for (const part of panel.querySelectorAll(".figures, .text, .ending")) part.replaceChildren();
}

// Returns the text, and its tokens a second: null if it was too short to time.
export async function showAnswer(panel, stream, signal) {
  const [figures, box, ending] = panel.querySelectorAll(".figures, .text, .ending");
  const meter = new Meter();
  let text = "", shown = "", finishReason = null, speculation = null;

  function show(piece, drafted) {
    const element = document.createElement(drafted ? "mark" : "span");
    element.textContent = shown.trim() ? piece : piece.trimStart();
    box.append(element);
    shown += piece;
  }

  try {
    for await (const { chunk, time } of stream) {
      for (const choice of chunk.choices) {
        const tokens = choice.logprobs?.content ?? [];
        for (const { token, drafted } of tokens) show(token, drafted);
        meter.add(tokens.length, time);
        text += choice.delta.content ?? "";
        finishReason = choice.finish_reason;
      }
      // The end-of-turn token took time too, and only the usage counts it.
      if (chunk.usage) meter.tokens = chunk.usage.completion_tokens;
      speculation = chunk.speculation ?? speculation;
      figures.textContent = formatStats(meter, speculation, Boolean(finishReason));
    }
  } catch (error) {
    if (box.hasChildNodes()) {
      ending.textContent = signal.aborted ? "Stopped here." : "Cut off here.";
    }
    throw error;
  }
  if (text.length > shown.length) show(text.slice(shown.length));  // a character that was broken off
  if (finishReason === "length") ending.textContent = "Cut off at “Most tokens”. Raise it to see the rest.";
  else if (!text.trim()) ending.textContent = "The model ended its turn without a word.";
  return { text, speed: meter.speed };
}

class Meter {
  tokens = 0;
  #start = null;
  #latest = null;
  #untimed = 0;  // the first delivery, of one token or several, was made before the clock started

  add(tokens, time) {
    this.#start ??= time;
    this.#latest = time;
    this.tokens += tokens;
    if (time === this.#start) this.#untimed = this.tokens;
  }

  get speed() {
    const tokens = this.tokens - this.#untimed, seconds = this.#latest - this.#start;
    return tokens >= FEWEST_TIMED_TOKENS && seconds >= FEWEST_TIMED_SECONDS ? tokens / seconds : null;
  }
}

function formatStats({ tokens, speed }, speculation, isFinished) {
  const figures = [tokens === 1 ? "1 token" : `${tokens} tokens`];
  if (speed) figures.push(`${speed.toFixed(1)} a second`);
  else if (isFinished) figures.push("too short to time");
  if (speculation?.steps) figures.push(`${(1 + speculation.accepted / speculation.steps).toFixed(2)} a step`);
  return figures.join(", ");
}
