// One row of the waterfall.

import { drawBars, outcomeTone, phaseLabel, swatch } from "./bars.js";
import { el, percentWidth, setText } from "./dom.js";
import { count, duration, joined, percent, shortId, words } from "./format.js";

const NOT_KNOWN = "–";

export class Row {
  #name = el("span", "mono clip");
  #swatch = swatch("whole");
  #state = el("span");
  #track = el("span", "track");
  #numbers = ["number wide", "number", "number wide", "number wide cached"].map((style) =>
    el("span", style),
  );

  constructor(request) {
    const state = el("span", "clip", this.#swatch, this.#state);
    this.node = el("div", "row", this.#name, state, this.#track, ...this.#numbers);
    this.node.id = `row-${request.id}`;
    this.node.dataset.id = request.id;
    this.node.setAttribute("role", "option");
    this.#name.textContent = request.clientId ?? shortId(request.id);
    this.#name.title = joined(request.clientId, request.id);
  }

  draw(request, now, origin, span) {
    const { outcome, phase, phases, receivedAt: start, cachedShare } = request;
    const end = start + request.duration(now);
    this.#swatch.hidden = !phase;
    if (phase) this.#swatch.dataset.phase = phase.name;
    this.#state.className = outcome ? outcomeTone(outcome) : "";
    this.#state.title = request.reason ? words(request.reason) : "";
    setText(this.#state, outcome ? words(outcome) : phase ? phaseLabel(phase.name) : "in flight");
    // Without the property there is no meter, so unknown does not look like 0.
    this.#numbers
      .at(-1)
      .style.setProperty("--share", cachedShare === null ? "" : percentWidth(cachedShare));
    drawBars(this.#track, { phases, start, end }, origin ?? start, span);
    [
      duration(request.ttft, NOT_KNOWN),
      duration(end - start),
      `${count(request.inputTokens, NOT_KNOWN)} → ${count(request.outputTokens, NOT_KNOWN)}`,
      percent(cachedShare, NOT_KNOWN),
    ].forEach((text, position) => setText(this.#numbers[position], text));
  }
}
