// The requests that the page knows of.

import { getTimeline } from "./api.js";
import { Request } from "./request.js";

// Of those in flight, and again of those that have ended.
export const MAX_REQUESTS = 1000;
const LOOKUP_MS = 250;

export class Requests {
  listed = false;
  // False where the start of prefill is learnt only with the first token.
  seesScheduling = true;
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
      this.#keep(new Request(id, event.data.client_id, event.time));
    }
    // There are more in flight than the page keeps, and this one's output is in no count.
    if (event.family === "generation" && !this.find(id))
      this.rate.markUncounted(event.time - 1, event.time);
    const request = this.#inFlight.get(id);
    request?.apply(event, this);
    if (request?.outcome) this.#keep(request);
  }

  // Asks the node for what events cannot tell: of rows on screen only, and four a second at most.
  async lookUpOneOf(visible) {
    const request = visible.find((one) => one.needsTimeline);
    if (!request || this.#lookingUp) return;
    this.#lookingUp = true;
    const changes = request.changes;
    try {
      const timeline = await getTimeline(request.id);
      if (timeline.outcome || changes === request.changes) request.takePhases(timeline);
    } catch (error) {
      if (error.status === 404) request.needsTimeline = false;
    }
    setTimeout(() => (this.#lookingUp = false), LOOKUP_MS);
  }

  #keep(request) {
    if (request.outcome) this.#inFlight.delete(request.id);
    const group = request.outcome ? this.#ended : this.#inFlight;
    group.set(request.id, request);
    if (group.size > MAX_REQUESTS) group.delete(group.keys().next().value);
  }
}
