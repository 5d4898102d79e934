// The node's routes. Paths are relative to the page, so any prefix works.
//
// Behind a load balancer any replica may get a call. So each call names the node that it is for:
// another node refuses it and closes the connection, and the call is sent again.

import { currentToken, refuseToken } from "./token.js";

const NODE_HEADER = "x-pulse-node";
const TIMEOUT_S = 10;
// For calls that may read all of history.
const HISTORY_TIMEOUT_S = 60;
const KEEP_ALIVE_S = 2;
const SILENCE_S = 3 * KEEP_ALIVE_S;
const TRIES_PER_REPLICA = 20;
const MAX_TRIES = 200;
const JITTER_MS = 20;
// This many answers in a row from the same nodes are taken to mean that there are no others.
const REPEATS = 12;

// By id, when each node last answered at this address.
export const seenNodes = new Map();
let pinned = null;
let isReachable = true;

// While the node is not `reachable`, only the calls that name it look for it.
export function pin(nodeId, reachable) {
  [pinned, isReachable] = [nodeId, reachable];
}

export class ApiError extends Error {
  constructor(message, status = null, code = null) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export class OtherNodeError extends ApiError {
  constructor(nodeIds) {
    super("Another node answered at this address.", 409, "other_node");
    this.nodeIds = nodeIds;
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
    if (!this.signal.aborted) return new ApiError("The node cannot be reached.");
    return new ApiError(`The node did not answer for ${this.seconds} s.`, null, "silent");
  }
}

async function sendOnce(path, watchdog, { method, headers, node }, tries) {
  watchdog.stop();
  // Two calls that retry in step could each get the same replica from a round robin every time.
  if (tries > 2) await pause(Math.random() * JITTER_MS);
  const token = await currentToken();
  watchdog.feed();
  const response = await fetch(path, {
    method,
    headers: { ...headers, authorization: `Bearer ${token}`, ...(node && { [NODE_HEADER]: node }) },
    signal: watchdog.signal,
    cache: "no-store",
  });
  const from = response.headers.get(NODE_HEADER);
  if (from) seenNodes.set(from, performance.now());
  const body = response.ok ? null : await response.json().catch(() => null);
  return { response, from, token, error: body?.error };
}

// Until one is pinned, any node may answer. Without `mayPrompt`, a refused token is an error.
async function send(path, watchdog, { node, mayPrompt = true, ...options }) {
  if (!node && !isReachable) throw new OtherNodeError([]);
  node ??= pinned;
  const request = { ...options, node };
  const others = new Set();
  for (let tries = 1; ; tries++) {
    const { response, from, token, error } = await sendOnce(path, watchdog, request, tries);
    const isRefused = response.status === 401;
    // Replicas may each have a token of their own, so one refusal does not settle it.
    if (isRefused && !node && tries < REPEATS) continue;
    if (from && node && from !== node) {
      others.add(from);
      if (tries >= Math.min(TRIES_PER_REPLICA * others.size, MAX_TRIES))
        throw new OtherNodeError([...others]);
    } else if (response.ok) {
      return response;
    } else if (isRefused && mayPrompt) {
      refuseToken(token);
      others.clear();
      tries = 0;
    } else {
      const message = error?.message ?? `The answer was HTTP ${response.status}.`;
      throw new ApiError(message, response.status, error?.code);
    }
  }
}

async function watched(seconds, work) {
  const watchdog = new Watchdog(seconds);
  try {
    return await work(watchdog);
  } catch (error) {
    throw watchdog.explain(error);
  } finally {
    watchdog.stop();
  }
}

export const call = (method, path, { timeout = TIMEOUT_S, ...options } = {}) =>
  watched(timeout, async (watchdog) => (await send(path, watchdog, { method, ...options })).json());

export const get = (path, options) => call("GET", path, options);

// Parameters that are empty are left out.
export function query(route, parameters, options) {
  const set = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return get(`${route}?${new URLSearchParams(set)}`, { timeout: HISTORY_TIMEOUT_S, ...options });
}

// Adds to `seenNodes`. No node has this id, so each refusal says who got it.
export const findReplicas = () =>
  watched(TIMEOUT_S, async (watchdog) => {
    for (let tries = 1, repeats = 0; repeats < REPEATS && tries <= MAX_TRIES; tries++) {
      const before = seenNodes.size;
      await sendOnce("state", watchdog, { node: "none" }, tries);
      repeats = seenNodes.size > before ? 0 : repeats + 1;
    }
  });

// Yields the frames of each read as `{id, data}`. A read may hold none, as a keep-alive does.
// Without `follow`, it ends after the events that the node has now. `stop` ends it early.
export async function* readEvents(lastId, follow, stop) {
  const watchdog = new Watchdog(follow ? SILENCE_S : TIMEOUT_S);
  const abort = () => watchdog.abort();
  stop.addEventListener("abort", abort);
  try {
    const headers = lastId ? { "last-event-id": lastId } : {};
    const how = follow ? `keep_alive=${KEEP_ALIVE_S}` : "follow=false";
    const response = await send(`events?replay=true&${how}`, watchdog, { headers });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let read = await reader.read(); !read.done; read = await reader.read()) {
      watchdog.stop();
      const frames = (rest + read.value).split("\n\n");
      rest = frames.pop();
      yield frames.map(parseFrame).filter((frame) => frame.data);
      watchdog.feed();
    }
  } catch (error) {
    if (!stop.aborted) throw watchdog.explain(error);
  } finally {
    stop.removeEventListener("abort", abort);
    watchdog.stop();
    abort();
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

// A bug of the page's own must show, and must not end the loop that hit it.
export function describe(error) {
  if (error instanceof ApiError) return error.message;
  reportError(error);
  return `The page failed with ${error}.`;
}

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
