// The requests that the page knows of.

import { ApiError, get } from "./api.js";
import { Request } from "./request.js";

// Of those in flight, and again of those that have ended.
export const MAX_REQUESTS = 1000;
const LOOKUP_MS = 150;
// The route's default limit.
const MAX_LOOKED_UP = 100;

export class Requests {
  listed = false;
  #inFlight = new Map();
  #ended = new Map();
  #lookingUp = false;

  constructor(rate) {
    this.rate = rate;
  }

  get inFlight() {
    return [...this.#inFlight.values()];
  }

  get all() {
    return [...this.#ended.values(), ...this.#inFlight.values()];
  }

  find(id) {
    return this.#inFlight.get(id) ?? this.#ended.get(id);
  }

  replace(timelines) {
    this.listed = true;
    this.#inFlight.clear();
    this.#ended.clear();
    for (const timeline of timelines.sort((a, b) => a.received_at - b.received_at)) {
      this.#keep(Request.from(timeline));
    }
  }

  apply(event) {
    const id = event.request_id;
    if (event.kind === "request_received" && !this.find(id)) {
      this.#keep(new Request(id, event.data.client_id, event.time, event.data.tenant));
    }
    // There are more in flight than the page keeps, and this one's output is in no count.
    if (event.family === "generation" && !this.find(id))
      this.rate.markUncounted(event.time - 1, event.time);
    const request = this.#inFlight.get(id);
    request?.apply(event, this.rate);
    if (request?.outcome) this.#keep(request);
  }

  // Of rows on screen only, in one call, and only so often, so that the cost to the node does
  // not grow with its traffic.
  async refreshPhases(visible) {
    const stale = visible.filter((one) => one.hasStalePhases).slice(0, MAX_LOOKED_UP);
    if (!stale.length || this.#lookingUp) return;
    this.#lookingUp = true;
    const changes = stale.map((one) => one.changes);
    try {
      const found = await get(`requests?id=${stale.map(({ id }) => id).join(",")}`);
      const byId = new Map(found.requests.map((timeline) => [timeline.id, timeline]));
      stale.forEach((one, position) => {
        if (byId.has(one.id) || !found.silent_workers)
          one.setPhases(byId.get(one.id), changes[position]);
      });
    } catch (error) {
      // The connection shows what is wrong, and the next call tries again.
      if (!(error instanceof ApiError)) throw error;
    } finally {
      setTimeout(() => (this.#lookingUp = false), LOOKUP_MS);
    }
  }

  #keep(request) {
    if (request.outcome) this.#inFlight.delete(request.id);
    const group = request.outcome ? this.#ended : this.#inFlight;
    group.set(request.id, request);
    if (group.size > MAX_REQUESTS) group.delete(group.keys().next().value);
  }
}
