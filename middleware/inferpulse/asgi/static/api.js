// The node's routes. Paths are relative to the page, so any prefix works.

import { currentToken, refuseToken } from "./token.js";

const TIMEOUT_S = 10;
// The stream sends a keep-alive every 15 s.
const SILENCE_S = 40;

export class ApiError extends Error {
  constructor(message, status = null) {
    super(message);
    this.status = status;
  }
}

// Aborts a fetch that has shown no sign of life for `seconds`.
class Watchdog extends AbortController {
  #timer;

  constructor(seconds) {
    super();
    this.seconds = seconds;
  }

  feed() {
    this.stop();
    this.#timer = setTimeout(() => this.abort(), this.seconds * 1000);
  }

  stop() {
    clearTimeout(this.#timer);
  }

  explain(error) {
    if (error instanceof ApiError) return error;
    if (error instanceof SyntaxError) return new ApiError("The answer was not valid JSON.");
    const silent = `The node did not answer for ${this.seconds} s.`;
    return new ApiError(this.signal.aborted ? silent : "The node cannot be reached.");
  }
}

async function send(method, path, watchdog, headers = {}) {
  for (;;) {
    const token = await currentToken();
    watchdog.feed();
    const response = await fetch(path, {
      method,
      headers: { ...headers, authorization: `Bearer ${token}` },
      signal: watchdog.signal,
      cache: "no-store",
    });
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    if (response.status !== 401) {
      throw new ApiError(
        body?.error?.message ?? `The answer was HTTP ${response.status}.`,
        response.status,
      );
    }
    watchdog.stop();
    refuseToken(token);
  }
}

export async function call(method, path) {
  const watchdog = new Watchdog(TIMEOUT_S);
  try {
    return await (await send(method, path, watchdog)).json();
  } catch (error) {
    throw watchdog.explain(error);
  } finally {
    watchdog.stop();
  }
}

export const get = (path) => call("GET", path);

export async function getTimeline(id) {
  if (id === "." || id === "..")
    throw new ApiError(`A browser cannot put the id "${id}" in a URL.`);
  return get(`requests/${encodeURIComponent(id)}`);
}

// Yields the frames of each read as `{id, data}`. A read may hold none, as the first one can.
export async function* readEvents(lastId) {
  const watchdog = new Watchdog(SILENCE_S);
  try {
    const headers = lastId ? { "last-event-id": lastId } : {};
    const response = await send("GET", "events?replay=true", watchdog, headers);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let read = await reader.read(); !read.done; read = await reader.read()) {
      watchdog.feed();
      const frames = (rest + read.value).split("\n\n");
      rest = frames.pop();
      yield frames.map(parseFrame).filter((frame) => frame.data);
    }
  } catch (error) {
    throw watchdog.explain(error);
  } finally {
    watchdog.stop();
    watchdog.abort();
  }
}

function parseFrame(text) {
  const frame = {};
  for (const line of text.split("\n")) {
    if (line.startsWith("id: ")) frame.id = line.slice(4);
    else if (line.startsWith("data: ")) frame.data = JSON.parse(line.slice(6));
  }
  return frame;
}
