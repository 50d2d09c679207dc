// Requests to the server. Every failure becomes an error whose message can be shown as it is.

const UNREACHABLE = "The server cannot be reached. Check that it is running, and try again.";
const LOST = "The answer was cut off: the connection to the server was lost.";

class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function getInfo(signal) {
  return (await send("info", { signal })).json();
}

export async function getSample() {
  return new File([await (await send("playground/sample.jpg")).blob()], "sample.jpg");
}

// Only the server knows its limit of pixels and its decoders. Tokenizing tries both.
export async function checkPicture(uri, key) {
  await post("tokenize", JSON.stringify({ inputs: `![](${uri})` }), key);
}

// Yields each chunk with the time of its arrival in seconds. Those of one read share their time.
export async function* streamChat(body, key, signal) {
  const response = await post("v1/chat/completions", body, key, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done || signal.aborted) throw new Error(LOST);
    const time = performance.now() / 1000;
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(`The answer was cut off: ${chunk.error.message}.`);
      yield { chunk, time };
    }
  }
}

function post(path, body, key, signal) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server compares them with the key's UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  return send(path, { method: "POST", headers, body, signal });
}

async function send(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (response.ok) return response;
  throw new Refusal(await explain(response, options?.headers?.Authorization), response.status);
}

async function explain(response, key) {
  const { status } = response;
  if (status === 401) return key ? "That API key is wrong." : "This server needs its API key.";
  const body = await response.json().catch(() => null);
  const cause = body?.error?.message ?? body?.error;
  if (!cause) {  // a proxy has answered
    if (status === 413) return "The request is too large for a proxy in front of the server.";
    return status >= 502 ? UNREACHABLE : `The request failed with status ${status}.`;
  }
  if (status === 429) return `The server is busy: ${cause}. Try again in a moment.`;
  return `The server ${status === 422 ? "refused" : "could not answer"}: ${cause}.`;
}
