// Finds requests by any of their ids.

import { ApiError, get, query } from "./api.js";
import { MAX_LOOKED_UP } from "./requests.js";

const SHORTEST_PREFIX = 4;
const ATTEMPTS_SHOWN = 5;

// Another replica has the request.
export class ElsewhereError extends ApiError {
  constructor(message, node, id) {
    super(message, 404);
    Object.assign(this, { node, id });
  }
}

export async function getTimeline(anyId, options) {
  // A browser takes these for parts of the path, however they are escaped.
  if (anyId !== "." && anyId !== "..") return get(`requests/${encodeURIComponent(anyId)}`, options);
  const [newest] = (await query("requests", { any_id: anyId, limit: 1 }, options)).requests;
  if (!newest) throw new ApiError(`No request that is kept has the id '${anyId}'.`, 404);
  return getTimeline(newest.id, options);
}

// By a whole id, then by the start of one that the page has, and then on the other replicas.
export async function findTimeline(text, known, replicas) {
  try {
    return await getTimeline(text);
  } catch (error) {
    if (error.status !== 404) throw error;
    const matches = text.length < SHORTEST_PREFIX ? [] : known.filter((r) => r.hasIdStarting(text));
    if (matches.length === 1 && matches[0].id !== text) return getTimeline(matches[0].id);
    if (matches.length > 1)
      throw new ApiError(`${matches.length} ids start with ${text}. Type more of it.`, 404);
    for (const node of await replicas.findOthers()) {
      const found = await getTimeline(text, { node: node.id, mayPrompt: false }).catch(() => null);
      const [here, there] = [replicas.shown, node].map((one) => replicas.label(one));
      if (found)
        throw new ElsewhereError(
          `Node ${there} has this request. This is ${here}.`,
          node,
          found.id,
        );
    }
    throw error;
  }
}

// The requests that have the id that was asked for, or else the same caller's request id.
export async function findAttempts(timeline, askedFor) {
  const anyId = askedFor === timeline.response_id ? askedFor : timeline.client_id;
  if (!anyId) return null;
  return { anyId, ...(await query("requests", { any_id: anyId, limit: ATTEMPTS_SHOWN })) };
}

// By our ids. Those that the node no longer has are left out.
export async function findAll(ids) {
  const found = [];
  for (let at = 0; at < ids.length; at += MAX_LOOKED_UP)
    found.push(...(await query("requests", { id: ids.slice(at, at + MAX_LOOKED_UP) })).requests);
  return found;
}
