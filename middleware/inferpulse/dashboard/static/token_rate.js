// Output tokens per second. A chunk is not a token, so some seconds have only a lower bound.

import { WINDOW_S } from "./plot.js";

export class TokenRate {
  // Nothing is known past this time while the event stream is down.
  followedUntil = 0;
  // Counts arrive this often, so the newest seconds are still filling. After that, a request that
  // has said nothing has made nothing.
  progressInterval = 1;
  #tokens = new Map();
  #uncounted = new Set();
  #since = null;

  // The page was not following the node between `from` and `to`.
  resume(from, to) {
    this.#since ??= Math.ceil(to);
    this.markUncounted(from, to);
  }

  // Spreads the tokens evenly over the time in which they were made.
  add(from, to, tokens) {
    for (const second of seconds(from, to)) {
      const share =
        to > from ? (Math.min(to, second + 1) - Math.max(from, second)) / (to - from) : 1;
      this.#tokens.set(second, (this.#tokens.get(second) ?? 0) + tokens * share);
    }
  }

  markUncounted(from, to) {
    for (const second of seconds(from, to)) this.#uncounted.add(second);
  }

  forgetBefore(time) {
    for (const kept of [this.#tokens, this.#uncounted]) {
      for (const second of kept.keys()) if (second < time) kept.delete(second);
    }
  }

  // Each is {time, value, exact}. A lower bound of 0 says nothing, so its value is null.
  points(now, inFlight) {
    if (this.#since === null) return [];
    const pending = inFlight.map((request) => request.uncounted).filter(Boolean);
    const last = now - Math.max(this.progressInterval, 1) - 2;
    const points = [];
    for (const second of seconds(Math.max(this.#since, now - WINDOW_S), last)) {
      const exact =
        second + 1 <= this.followedUntil &&
        !this.#uncounted.has(second) &&
        !pending.some(([from, to]) => second + 1 > from && second <= to);
      const tokens = this.#tokens.get(second) ?? 0;
      points.push({ time: second + 1, value: exact || tokens ? tokens : null, exact });
    }
    return points;
  }
}

function* seconds(from, to) {
  for (let second = Math.floor(Math.max(from, to - WINDOW_S)); second <= to; second++) yield second;
}
