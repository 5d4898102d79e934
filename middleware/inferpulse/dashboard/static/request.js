// One row of the waterfall. Events keep its counts current. Its phases are the node's: an event
// only says that they should be fetched again.

const OUTCOMES = ["completed", "failed", "cancelled", "timed_out", "rejected"];
const OUTCOME_KINDS = new Map(OUTCOMES.map((outcome) => [`request_${outcome}`, outcome]));

export const outcomeOf = ({ outcome, unfinished }) => outcome ?? (unfinished ? "unfinished" : null);

export class Request {
  // Each is {name, start, end}; `end` is null while it lasts. Only the first sequence's are kept.
  phases = [];
  delays = [];
  responseId = null;
  // Its node's name, if it was listed. History may hold the ended runs of others.
  node = null;
  // One whose process ended before it did is `unfinished`.
  outcome = null;
  reason = null;
  endedAt = null;
  ttft = null;
  inputTokens = null;
  outputTokens = null;
  cachedTokens = null;
  preemptions = 0;
  // The time up to which `outputTokens` holds. Null until output can have begun.
  countedAt = null;
  // Counts the events that may have changed its phases.
  changes = 0;
  #phasesAsOf = 0;
  #hasEngine = false;
  #isStream = false;
  // When output was last seen, whether or not it had a count.
  #outputAt = null;
  // The indexes of the sequences that are preempted now.
  #preempted = new Set();
  // Events up to this time are already counted in the listed timeline.
  #listedAt = -Infinity;

  constructor(id, clientId, receivedAt, tenant) {
    Object.assign(this, { id, clientId, receivedAt, tenant });
  }

  static from(timeline) {
    const { id, client_id, received_at, tenant } = timeline;
    const request = new Request(id, client_id, received_at, tenant);
    request.setPhases(timeline, 0);
    request.setProgress(timeline);
    request.#listedAt = timeline.received_at + timeline.duration_s;
    request.preemptions = timeline.preemptions ?? 0;
    for (const { name, index, open } of timeline.phases) {
      request.#hasEngine ||= index != null || name === "tokenize";
      if (open && name === "preempted") request.#preempted.add(index);
    }
    request.node = timeline.node;
    if (timeline.ttft_s != null) request.#outputAt = request.#listedAt;
    if (!request.outcome && (timeline.ttft_s != null || !request.#hasEngine)) {
      request.countedAt =
        timeline.output_tokens == null ? (request.phase?.start ?? null) : request.#listedAt;
    }
    return request;
  }

  get phase() {
    const last = this.phases.at(-1);
    return last?.end === null && !this.outcome ? last : null;
  }

  get hasStalePhases() {
    return this.#phasesAsOf !== this.changes;
  }

  get isPreempted() {
    return this.#preempted.size > 0;
  }

  get cachedShare() {
    return this.cachedTokens != null && this.inputTokens
      ? this.cachedTokens / this.inputTokens
      : null;
  }

  // The time in which it may have made tokens that are in no count yet, as [from, to], or null.
  // An engine counts all output, and a stream shows when there was some. A whole answer hides both.
  get uncounted() {
    if (this.countedAt === null || this.isPreempted) return null;
    if (!this.#hasEngine && !this.#isStream) return [this.countedAt, Infinity];
    return this.#outputAt > this.countedAt ? [this.countedAt, this.#outputAt] : null;
  }

  hasIdStarting(text) {
    return [this.id, this.clientId, this.responseId].some((id) => id?.startsWith(text));
  }

  duration(now) {
    // An event can be newer than the page's idea of the time.
    return Math.max((this.endedAt ?? now) - this.receivedAt, this.ttft ?? 0);
  }

  // `changes` is the count from before the timeline was asked for. With no timeline, the node no
  // longer has the request, and is not asked again.
  setPhases(timeline, changes) {
    this.#phasesAsOf = changes;
    if (!timeline) return;
    this.tenant = timeline.tenant;
    this.responseId = timeline.response_id;
    this.delays = timeline.delays ?? [];
    this.#isStream ||= Boolean(timeline.stream);
    const sequence = timeline.phases.find((phase) => phase.index != null)?.index ?? null;
    this.phases = phasesOf(timeline, sequence);
  }

  // For one that is listed, or that the page does not follow by its events.
  setProgress(timeline) {
    this.#setCounts(timeline);
    this.outcome = outcomeOf(timeline);
    if (this.outcome) this.endedAt = timeline.received_at + timeline.duration_s;
  }

  // `rate` is told of the output that the event accounts for.
  apply({ kind, source, time, data }, rate) {
    if (this.outcome) return;
    if (!kind.endsWith("_progress")) this.changes += 1;
    if (OUTCOME_KINDS.has(kind)) return this.#end(OUTCOME_KINDS.get(kind), time, data, rate);
    if (source === "engine" && !this.#hasEngine) [this.#hasEngine, this.countedAt] = [true, null];
    switch (kind) {
      case "request_admitted":
        if (!this.#hasEngine) this.countedAt ??= time;
        break;
      case "tokenization_completed":
      case "prefill_started":
      case "cache_lookup_hit":
      case "cache_lookup_partial":
      case "cache_lookup_miss":
      case "prompt_cache_restore_hit":
      case "prompt_cache_restore_partial":
        this.inputTokens ??= data.prompt_tokens;
        this.cachedTokens = data.cached_tokens ?? this.cachedTokens;
        break;
      case "generation_started":
        if (this.outputTokens == null) this.countedAt = time;
        break;
      case "first_token_produced":
        this.ttft = data.ttft_s;
        this.#noteOutput(time);
        break;
      case "generation_progress":
        this.#noteOutput(time);
        this.#count(time, data.output_tokens, rate);
        break;
      case "cache_trim":
        if (time > this.#listedAt || !this.preemptions) this.preemptions += 1;
        this.#preempted.add(data.index);
        break;
      case "request_resumed":
      case "generation_completed":
        this.#preempted.delete(data.index);
        break;
    }
  }

  #noteOutput(time) {
    this.#isStream = true;
    this.#outputAt = Math.max(this.#outputAt ?? 0, time);
  }

  #count(time, tokens, rate) {
    if (tokens == null || tokens < (this.outputTokens ?? 0)) return;
    rate.add(Math.min(this.countedAt ?? time, time), time, tokens - (this.outputTokens ?? 0));
    this.outputTokens = tokens;
    this.countedAt = time;
  }

  #end(outcome, time, data, rate) {
    if (data.output_tokens != null) this.#count(time, data.output_tokens, rate);
    else if (this.countedAt !== null && outcome !== "rejected" && data.operation !== "embeddings") {
      rate.markUncounted(this.countedAt, time);
    }
    this.#setCounts(data);
    this.outcome = outcome;
    this.endedAt = this.receivedAt + data.duration_s;
  }

  #setCounts(fields) {
    this.tenant = fields.tenant;
    this.reason = fields.reason;
    this.ttft = fields.ttft_s;
    this.inputTokens = fields.input_tokens;
    this.outputTokens = fields.output_tokens;
    this.cachedTokens = fields.cached_tokens;
  }
}

// The phases of one sequence, with those that belong to the whole request.
export function phasesOf(timeline, sequence) {
  return timeline.phases
    .filter(({ index }) => index == null || index === sequence)
    .map(({ name, start_s, duration_s, open }) => {
      const start = timeline.received_at + start_s;
      return { name, start, end: open ? null : start + duration_s };
    });
}
