// Follows the node's events, and lists its requests whenever some events were lost.

import { describe, get, pause, readEvents } from "./api.js";
import { MAX_REQUESTS } from "./requests.js";
import { StreamTurn } from "./tabs.js";

const POLL_MS = 500;
const RETRY_MS = [250, 500, 1000, 2000, 4000];
// Listing requests costs the node real time, so it is done only to catch up.
const RELIST_MS = 10_000;
// The node keeps no more progress events than this, and does not say when it has dropped one.
const KEPT_PROGRESS = 512;
// After a stream has gone silent, as behind a proxy that buffers, the page polls for this long.
const AVOID_STREAM_MS = 60_000;

export class EventReader {
  error = null;
  // Whether the page's requests are current.
  following = false;
  // When the last sign of life came, by this computer's clock.
  heardAt = null;
  #lastId = null;
  #lastGap = null;
  #needsRelist = true;
  #listedAt = -Infinity;
  #silentAt = -Infinity;
  #stop = new AbortController();
  #turn = new StreamTurn(() => this.#stop.abort());

  // `listener` has onList, onEvent, onGap, onProgressLost and onChange.
  constructor(listener) {
    this.listener = listener;
  }

  // What the page has is of a run that has ended.
  restart() {
    this.following = false;
    this.#needsRelist = true;
    this.#listedAt = -Infinity;
    this.#stop.abort();
  }

  async run() {
    for (let failures = 0; ;) {
      const follow = this.#turn.isOurs && performance.now() - this.#silentAt >= AVOID_STREAM_MS;
      const { signal } = (this.#stop = new AbortController());
      let progress = 0;
      try {
        for await (const frames of readEvents(this.#lastId, follow, signal)) {
          await this.#handle(frames);
          progress += frames.filter(({ data }) => data.kind.endsWith("_progress")).length;
          failures = 0;
        }
        if (!follow && progress >= KEPT_PROGRESS) this.listener.onProgressLost();
        if (signal.aborted) continue;
        if (!follow) {
          await pause(POLL_MS);
          continue;
        }
        this.error = "The node closed it.";
      } catch (error) {
        this.error = describe(error);
        if (error.code === "silent") this.#silentAt = performance.now();
        if (error.status === 400) [this.#lastId, this.#needsRelist] = [null, true];
      }
      this.following = false;
      this.listener.onChange();
      await pause(RETRY_MS[Math.min(failures++, RETRY_MS.length - 1)]);
    }
  }

  // The stream is open while we list, and is not read meanwhile, so nothing falls between the two.
  async #handle(frames) {
    for (const { data } of frames) if (data.kind === "gap") this.#noteGap(data);
    if (this.#needsRelist && performance.now() - this.#listedAt >= RELIST_MS) await this.#list();
    for (const { id, data } of frames) {
      if (data.kind !== "gap") this.listener.onEvent(data);
      this.#lastId = id ?? this.#lastId;
    }
    const recovered = !this.following;
    this.following = !this.#needsRelist;
    this.error = this.#needsRelist ? "Events were lost, and the page is catching up." : null;
    if (this.following) this.heardAt = Date.now();
    if (recovered || this.#needsRelist) this.listener.onChange();
  }

  // Each poll is told of the same gap, until an event moves its position on.
  #noteGap(gap) {
    const key = `${gap.reason} ${this.#lastId}`;
    if (key === this.#lastGap && !this.#needsRelist) return;
    if (key !== this.#lastGap) this.listener.onGap(gap);
    this.#lastGap = key;
    this.#needsRelist = true;
    if (gap.reason === "restarted") this.#listedAt = -Infinity;
  }

  async #list() {
    const listing = await get(`requests?limit=${MAX_REQUESTS}`);
    if (listing.matched > listing.requests.length) {
      const inFlight = await get(`requests?outcome=in_flight&limit=${MAX_REQUESTS}`);
      listing.requests.push(...inFlight.requests);
    }
    const { time } = await get("state");
    this.#needsRelist = false;
    this.#listedAt = performance.now();
    this.listener.onList(listing, time);
  }
}
