// The requests that the list should show. With a filter they are the node's answer, which the
// page's own requests keep current.

import { FILTERS, view } from "./address.js";
import { describe, query } from "./api.js";
import { isFiltered, keyOf, listingParameters, requestTest, timeRange } from "./filters.js";
import { count, plural } from "./format.js";
import { Request } from "./request.js";
import { MAX_REQUESTS, summaryOf } from "./requests.js";

const RETRY_MS = 3000;

export class Listing {
  error = null;
  #key = null;
  #failedAt = null;
  // Null until the node has answered.
  #answer = null;
  #found = new Map();

  constructor(requests) {
    this.requests = requests;
  }

  get isReady() {
    return this.requests.answer !== null && (!isFiltered() || this.#answer !== null);
  }

  get all() {
    return [...new Set([...this.#found.values(), ...this.requests.all])];
  }

  // Sentences on what the node could not read.
  get problems() {
    const answer = isFiltered() ? this.#answer : this.requests.answer;
    const { problems = [], silentWorkers } = answer ?? {};
    const silent = `${plural(silentWorkers, "worker")} did not answer, so requests may be missing.`;
    return silentWorkers ? [...problems, silent] : problems;
  }

  // In the order in which they are shown.
  matching(now, node) {
    const range = timeRange(now);
    const key = view.order === "slowest" ? (one) => one.duration(now) : (one) => one.receivedAt;
    const sorted = (requests) => requests.sort((a, b) => key(a) - key(b)).reverse();
    this.#askIfNeeded(range);
    if (!isFiltered()) return sorted(this.requests.all);
    if (range.error || !this.#answer) return [];
    const matches = requestTest(range, node);
    for (const one of this.requests.all) {
      const listed = this.#found.get(one.id);
      one.responseId ??= listed?.responseId;
      if (listed || matches(one)) this.#found.set(one.id, one);
    }
    const kept = sorted([...this.#found.values()].filter(matches)).slice(0, 2 * MAX_REQUESTS);
    this.#found = new Map(kept.map((one) => [one.id, one]));
    return kept;
  }

  describeCount(shown) {
    const { matched, listed } = (isFiltered() ? this.#answer : null) ?? {};
    if (!(matched > listed)) return count(shown);
    const which = view.order === "slowest" ? "slowest" : "newest";
    return view.show === "preempted"
      ? `${count(shown)} among the ${which} ${count(listed)}`
      : `the ${which} ${count(shown)} of ${count(matched + Math.max(shown - listed, 0))}`;
  }

  // The page lists again after it has lost events, and then this answer is out of date too.
  #askIfNeeded(range) {
    if (!this.requests.answer) return;
    const key = `${keyOf(FILTERS)} ${this.requests.listings}`;
    const isRetry = this.#failedAt !== null && performance.now() - this.#failedAt > RETRY_MS;
    if (key === this.#key && !isRetry) return;
    if (key !== this.#key) this.error = range.error ?? null;
    [this.#key, this.#answer, this.#failedAt] = [key, null, null];
    this.#found.clear();
    if (isFiltered() && !range.error) this.#ask(key, range);
  }

  async #ask(key, range) {
    try {
      const found = await query("requests", { ...listingParameters(range), limit: MAX_REQUESTS });
      if (key !== this.#key) return;
      this.#found = new Map(found.requests.map((one) => [one.id, Request.from(one)]));
      this.#answer = summaryOf(found);
      this.error = null;
    } catch (error) {
      if (key !== this.#key) return;
      this.error = describe(error);
      if (error.status !== 400) this.#failedAt = performance.now();
    }
  }
}
