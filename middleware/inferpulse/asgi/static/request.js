// One row of the waterfall: a listed timeline, carried forward by events.
// Events can be older than the timeline, so each step ignores what it already has.

const OUTCOMES = ["completed", "failed", "cancelled", "timed_out", "rejected"];
const OUTCOME_KINDS = new Map(OUTCOMES.map((outcome) => [`request_${outcome}`, outcome]));

export class Request {
  // Each is {name, start, end}; `end` is null while it lasts. Only the first sequence's are kept.
  phases = [];
  sequence = null;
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
  // No event marks the end of a preemption, so only the node's timeline can give it.
  needsTimeline = false;
  changes = 0;
  #hasEngine = false;
  #preemptedAt = -Infinity;

  constructor(id, clientId, receivedAt) {
    Object.assign(this, { id, clientId, receivedAt });
  }

  static from(timeline) {
    const request = new Request(timeline.id, timeline.client_id, timeline.received_at);
    request.takePhases(timeline);
    request.#takeCounts(timeline);
    const listedAt = timeline.received_at + timeline.duration_s;
    request.outcome = timeline.outcome;
    if (timeline.outcome) request.endedAt = listedAt;
    else if (timeline.ttft_s != null || !request.#hasEngine) {
      request.countedAt =
        timeline.output_tokens == null ? (request.phase?.start ?? null) : listedAt;
    }
    return request;
  }

  get phase() {
    const last = this.phases.at(-1);
    return last?.end === null ? last : null;
  }

  get cachedShare() {
    return this.cachedTokens != null && this.inputTokens
      ? this.cachedTokens / this.inputTokens
      : null;
  }

  duration(now) {
    return Math.max((this.endedAt ?? now) - this.receivedAt, 0);
  }

  takePhases(timeline) {
    this.sequence = timeline.phases.find((phase) => phase.index != null)?.index ?? null;
    this.#hasEngine =
      this.sequence !== null || timeline.phases.some(({ name }) => name === "tokenize");
    this.phases = phasesOf(timeline, this.sequence);
    this.preemptions = timeline.preemptions ?? 0;
    if (this.preemptions) this.#preemptedAt = timeline.received_at + timeline.duration_s;
    this.needsTimeline = false;
  }

  // `rate` is told of the output that the event accounts for.
  apply({ kind, source, time, data }, { rate, seesScheduling }) {
    if (this.outcome) return;
    if (OUTCOME_KINDS.has(kind)) return this.#end(OUTCOME_KINDS.get(kind), time, data, rate);
    if (source === "engine") this.#bindEngine();
    if (kind === "first_token_produced") this.ttft = data.ttft_s;
    else if (kind === "generation_progress") this.#count(time, data.output_tokens, rate);
    else if (kind === "generation_started" && this.outputTokens == null) this.countedAt = time;
    else if (kind === "cache_trim" && time > this.#preemptedAt) this.preemptions += 1;
    if (kind.endsWith("_progress") && this.phase?.name === "preempted") this.needsTimeline = true;
    this.sequence ??= data.index ?? null;
    if (data.index == null || data.index === this.sequence)
      this.#advance(kind, time, data, seesScheduling);
  }

  #advance(kind, time, data, seesScheduling) {
    const current = this.phase?.name;
    switch (kind) {
      case "request_queued":
        if (data.queue === "admission") this.#enter("admission", time);
        else if (!data.preempted) this.#enter(seesScheduling ? "queue" : "wait", time);
        break;
      case "request_admitted":
        if (this.#hasEngine) break;
        this.#enter("wait", time);
        this.countedAt ??= time;
        break;
      case "prompt_processing_started":
        this.#enter("tokenize", time);
        break;
      case "tokenization_completed":
        this.inputTokens ??= data.prompt_tokens;
        if (current === "tokenize") this.#enter(null, time);
        break;
      case "prefill_started":
      case "cache_lookup_hit":
      case "cache_lookup_partial":
      case "cache_lookup_miss":
      case "prompt_cache_restore_hit":
      case "prompt_cache_restore_partial":
        this.inputTokens ??= data.prompt_tokens;
        this.cachedTokens = data.cached_tokens ?? this.cachedTokens;
        if (kind !== "prefill_started") break;
        if (current === "wait") this.phase.name = "queue";
        this.#enter("prefill", time);
        break;
      case "cache_trim":
        if (current === "preempted") this.needsTimeline = true;
        this.#enter("preempted", time);
        break;
      case "generation_started":
        // Nothing said when prefill began, so this was not all queueing.
        if (current === "queue") this.phase.name = "wait";
        if (current === "preempted") this.needsTimeline = true;
        else this.#enter("decode", time);
        break;
      case "generation_completed":
        this.#enter(null, time);
        break;
    }
  }

  #enter(name, time) {
    const last = this.phases.at(-1);
    if (last && (time < (last.end ?? last.start) - 1e-6 || this.phase?.name === name)) return;
    if (this.phase?.name === "preempted") this.needsTimeline = true;
    if (this.phase) last.end = time;
    if (name) this.phases.push({ name, start: time, end: null });
    this.changes += 1;
  }

  // The wire's guess of "waiting" gives way to what the engine reports.
  #bindEngine() {
    if (this.#hasEngine) return;
    this.#hasEngine = true;
    this.countedAt = null;
    if (this.phase?.name === "wait") this.phases.pop();
  }

  #count(time, tokens, rate) {
    if (tokens == null || tokens < (this.outputTokens ?? 0)) return;
    rate.add(Math.min(this.countedAt ?? time, time), time, tokens - (this.outputTokens ?? 0));
    this.outputTokens = tokens;
    this.countedAt = time;
  }

  #end(outcome, time, data, rate) {
    if (outcome === "rejected" && !this.#hasEngine && this.phase?.name === "wait")
      this.phases.pop();
    this.#enter(null, Math.max(time, this.phase?.start ?? time));
    if (data.output_tokens != null) this.#count(time, data.output_tokens, rate);
    else if (this.countedAt !== null && outcome !== "rejected" && data.operation !== "embeddings") {
      rate.markUncounted(this.countedAt, time);
    }
    this.#takeCounts(data);
    this.outcome = outcome;
    this.endedAt = this.receivedAt + data.duration_s;
    this.changes += 1;
  }

  #takeCounts(fields) {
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
