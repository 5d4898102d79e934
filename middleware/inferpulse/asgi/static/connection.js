// Keeps the page in step with the node: the state once a second, and the event stream.

import { ApiError, get, readEvents } from "./api.js";
import { MAX_REQUESTS } from "./requests.js";

const POLL_MS = 1000;
const RETRY_MS = [250, 500, 1000, 2000, 4000];
// Listing requests costs the serving event loop real time, so it is done only to catch up.
const RELIST_MS = 10_000;

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export class Connection {
  state = null;
  stateError = null;
  streamError = null;
  // Whether the page's requests are current.
  following = false;
  #stateAt = 0;
  #now = 0;
  #lastId = null;
  #needsRelist = true;
  #listedAt = -Infinity;

  // `listener` has onState, onList, onEvent, onGap and onChange.
  constructor(listener) {
    this.listener = listener;
  }

  start() {
    this.#poll();
    this.#follow();
  }

  // The node's time, whatever this computer's clock says. It stops while disconnected.
  now() {
    if (this.state && this.following && !this.stateError) {
      this.#now = this.state.time + Math.min(performance.now() - this.#stateAt, 2 * POLL_MS) / 1000;
    }
    return this.#now;
  }

  async refresh() {
    try {
      this.state = await get("state");
      this.#stateAt = performance.now();
      this.stateError = null;
      this.listener.onState(this.state);
    } catch (error) {
      this.stateError = describe(error);
    }
    this.listener.onChange();
  }

  async #poll() {
    for (;;) {
      await this.refresh();
      await pause(POLL_MS);
    }
  }

  async #follow() {
    for (let failures = 0; ; failures++) {
      try {
        for await (const frames of readEvents(this.#lastId)) {
          await this.#handleFrames(frames);
          failures = 0;
        }
        this.streamError = "The node closed it.";
      } catch (error) {
        this.streamError = describe(error);
        if (error.status === 400) [this.#lastId, this.#needsRelist] = [null, true];
      }
      this.following = false;
      this.listener.onChange();
      await pause(RETRY_MS[Math.min(failures, RETRY_MS.length - 1)]);
    }
  }

  // The stream is open while we list, and is not read meanwhile, so nothing falls between the two.
  async #handleFrames(frames) {
    for (const { data } of frames) {
      if (data.kind !== "gap") continue;
      this.#needsRelist = true;
      this.listener.onGap(data);
      if (data.reason === "restarted") this.#listedAt = -Infinity;
    }
    if (this.#needsRelist && performance.now() - this.#listedAt >= RELIST_MS) await this.#list();
    for (const { id, data } of frames) {
      if (data.kind !== "gap") this.listener.onEvent(data);
      this.#lastId = id ?? this.#lastId;
    }
    const recovered = !this.following;
    this.following = !this.#needsRelist;
    this.streamError = this.#needsRelist ? "Events were lost, and the page is catching up." : null;
    if (recovered || this.#needsRelist) this.listener.onChange();
  }

  async #list() {
    const { requests, matched } = await get(`requests?limit=${MAX_REQUESTS}`);
    if (matched > requests.length) {
      requests.push(...(await get(`requests?outcome=in_flight&limit=${MAX_REQUESTS}`)).requests);
    }
    const { time } = await get("state");
    this.#needsRelist = false;
    this.#listedAt = performance.now();
    this.listener.onList(requests, time);
  }
}

// A bug of the page's own must show, and must not end the loop that hit it.
function describe(error) {
  if (error instanceof ApiError) return error.message;
  reportError(error);
  return `The page failed with ${error}.`;
}
