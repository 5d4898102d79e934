// The requests that the list should show. With a filter they are the node's answer, which the
// page's own requests keep current.

import { FILTERS, view } from "./address.js";
import { describe, query } from "./api.js";
import { isFiltered, keyOf, listingParameters, requestTest, timeRange } from "./filters.js";
import { count, plural } from "./format.js";
import { Request } from "./request.js";
import { MAX_REQUESTS, summaryOf } from "./requests.js";

const RETRY_MS = 3000;
const RECOUNT_MS = 3000;

export class Listing {
  error = null;
  #key = null;
  #failedAt = null;
  // Null until the node has answered.
  #answer = null;
  #found = new Map();
  #listed = new Set();
  // More match than the list holds, so only the node can count them.
  #isCut = false;
  #counted = { at: 0, changes: 0 };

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
    const matches = requestTest(range, node, this.#listed);
    for (const one of this.requests.all) {
      const listed = this.#found.get(one.id);
      one.responseId ??= listed?.responseId;
      if (listed || matches(one)) this.#found.set(one.id, one);
    }
    const all = sorted([...this.#found.values()].filter(matches));
    const kept = all.slice(0, MAX_REQUESTS);
    this.#isCut ||= all.length > kept.length;
    if (this.#isCut || view.session) this.#recountIfDue(range);
    this.#found = new Map(kept.map((one) => [one.id, one]));
    return kept;
  }

  describeCount(shown) {
    if (!isFiltered() || !this.#isCut) return count(shown);
    const { matched, listed } = this.#answer;
    const which = view.order === "slowest" ? "slowest" : "newest";
    return view.show === "preempted"
      ? `${count(shown)} among the ${which} ${count(listed)}`
      : `the ${which} ${count(shown)} of ${count(Math.max(matched, shown))}`;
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
    this.#isCut = false;
    if (isFiltered() && !range.error) this.#ask(key, range);
  }

  // A session's new turns are found in this way too, and then it is listed again.
  async #recountIfDue(range) {
    const [key, answer, { changes }] = [this.#key, this.#answer, this.requests];
    if (changes === this.#counted.changes || performance.now() - this.#counted.at < RECOUNT_MS)
      return;
    this.#counted = { at: performance.now(), changes };
    try {
      const found = await query("requests", { ...listingParameters(range), limit: 1 });
      const hasNews =
        found.matched !== answer.matched || found.requests.some(({ id }) => !this.#listed.has(id));
      answer.matched = found.matched;
      if (view.session && hasNews && key === this.#key) await this.#ask(key, range);
    } catch {
      this.#counted.changes = null; // the connection shows what is wrong
    }
  }

  async #ask(key, range) {
    const { changes } = this.requests;
    try {
      const found = await query("requests", { ...listingParameters(range), limit: MAX_REQUESTS });
      if (key !== this.#key) return;
      this.#found = new Map(found.requests.map((one) => [one.id, Request.from(one)]));
      this.#listed = new Set(this.#found.keys());
      this.#answer = summaryOf(found);
      this.#isCut = Boolean(found.next);
      this.#counted = { at: performance.now(), changes };
      this.error = null;
    } catch (error) {
      if (key !== this.#key) return;
      this.error = describe(error);
      if (error.status !== 400) this.#failedAt = performance.now();
    }
  }
}
