// The requests that the page knows of.

import { ApiError, get } from "./api.js";
import { Request } from "./request.js";

// Of those in flight, and again of those that have ended.
export const MAX_REQUESTS = 1000;
const LOOKUP_MS = 150;
// The route's default limit.
export const MAX_LOOKED_UP = 100;
// No event says that a request was delayed, so those in flight are read again this often.
const DELAYS_MS = 2000;

// What a listing says, besides its requests.
export function summaryOf({ requests, matched, problems, silent_workers: silentWorkers }) {
  return { listed: requests.length, matched, problems, silentWorkers };
}

export class Requests {
  // Of the last listing, and how many there have been.
  answer = null;
  listings = 0;
  // Rises when a request arrives or ends.
  changes = 0;
  #inFlight = new Map();
  #ended = new Map();
  #lookingUp = false;
  #delaysReadAt = 0;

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

  replace(listing) {
    this.answer = summaryOf(listing);
    this.listings += 1;
    this.#inFlight.clear();
    this.#ended.clear();
    for (const timeline of listing.requests.sort((a, b) => a.received_at - b.received_at)) {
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
    const isDue = performance.now() - this.#delaysReadAt >= DELAYS_MS;
    const stale = visible
      .filter((one) => one.hasStalePhases || (isDue && !one.outcome))
      .slice(0, MAX_LOOKED_UP);
    if (!stale.length || this.#lookingUp) return;
    this.#lookingUp = true;
    if (isDue) this.#delaysReadAt = performance.now();
    const changes = stale.map((one) => one.changes);
    try {
      const found = await get(`requests?id=${stale.map(({ id }) => id).join(",")}`);
      const byId = new Map(found.requests.map((timeline) => [timeline.id, timeline]));
      stale.forEach((one, position) => {
        const timeline = byId.get(one.id);
        if (timeline || !found.silent_workers) one.setPhases(timeline, changes[position]);
        if (timeline && this.find(one.id) !== one) one.setProgress(timeline);
      });
    } catch (error) {
      // The connection shows what is wrong, and the next call tries again.
      if (!(error instanceof ApiError)) throw error;
    } finally {
      setTimeout(() => (this.#lookingUp = false), LOOKUP_MS);
    }
  }

  #keep(request) {
    this.changes += 1;
    if (request.outcome) this.#inFlight.delete(request.id);
    const group = request.outcome ? this.#ended : this.#inFlight;
    group.set(request.id, request);
    if (group.size > MAX_REQUESTS) group.delete(group.keys().next().value);
  }
}
