// Output tokens per second. A chunk is not a token, so some seconds have only a lower bound.

import { WINDOW_S } from "./plot.js";

// Counts arrive about once a second, so the newest seconds are still filling.
const LAG_S = 2;

export class TokenRate {
  // Nothing is known past this time while the event stream is down.
  followedUntil = 0;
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
    const producing = inFlight.filter((one) => one.countedAt !== null && !one.isPreempted);
    const countedAt = Math.min(
      this.followedUntil,
      ...producing.map((request) => request.countedAt),
    );
    const points = [];
    for (const second of seconds(Math.max(this.#since, now - WINDOW_S), now - LAG_S - 1)) {
      const exact = second + 1 <= countedAt && !this.#uncounted.has(second);
      const tokens = this.#tokens.get(second) ?? 0;
      points.push({ time: second + 1, value: exact || tokens ? tokens : null, exact });
    }
    return points;
  }
}

function* seconds(from, to) {
  for (let second = Math.floor(Math.max(from, to - WINDOW_S)); second <= to; second++) yield second;
}
