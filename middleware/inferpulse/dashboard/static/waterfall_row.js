// One row of the waterfall.

import { drawBars, outcomeTone, phaseLabel, swatch } from "./bars.js";
import { delayMarks } from "./delays.js";
import { el, percentWidth, setText, update } from "./dom.js";
import { NOT_KNOWN, count, dateAndTime, duration, joined, percent, words } from "./format.js";

export class Row {
  #labels = el("span", "labels muted");
  #drawn = [];
  #swatch = swatch("whole");
  #state = el("span");
  #track = el("span", "track");
  #lane = el("span", "lane");
  #numbers = ["number wide", "number total", "number wide", "number wide cached"].map((style) =>
    el("span", style),
  );

  constructor(request) {
    this.node = el(
      "div",
      "row",
      el("span", "who", el("span", "mono id whole", request.id), this.#labels),
      el("span", "state clip", this.#swatch, this.#state),
      el("span", "bars", this.#track, this.#lane),
      ...this.#numbers,
    );
    this.#track.title = `Received ${dateAndTime(request.receivedAt)}`;
    this.node.id = `row-${request.id}`;
    this.node.dataset.id = request.id;
    this.node.setAttribute("role", "option");
  }

  // `node` is the name of the one that is shown.
  draw(request, { now, origin, span, node }) {
    const { outcome, phase, phases, receivedAt: start, cachedShare } = request;
    const end = start + request.duration(now);
    // Of one that has ended, all else comes with its phases.
    const drawn = [outcome, phases, origin, span];
    if (outcome && drawn.every((value, at) => value === this.#drawn[at])) return;
    this.#drawn = drawn;
    this.#drawLabels(request, node);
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
    update(this.#lane, delayMarks(request.delays, start - (origin ?? start), span));
    [
      duration(request.ttft, NOT_KNOWN),
      `${outcome === "unfinished" ? "≥ " : ""}${duration(end - start)}`,
      `${count(request.inputTokens, NOT_KNOWN)} → ${count(request.outputTokens, NOT_KNOWN)}`,
      percent(cachedShare, NOT_KNOWN),
    ].forEach((text, position) => setText(this.#numbers[position], text));
  }

  #drawLabels(request, node) {
    const { clientId, tenant } = request;
    const elsewhere = otherNode(request, node);
    const title = joined(
      clientId && `Caller’s request id ${clientId}`,
      tenant && `tenant ${tenant}`,
      elsewhere && `served by node ${elsewhere}`,
    );
    if (title === this.#labels.title) return;
    this.#labels.title = title;
    update(this.#labels, [
      clientId ? el("span", "clip whole", clientId) : null,
      tenant ? el("span", "clip tag", tenant) : null,
      elsewhere ? el("span", "clip tag warn", `on ${elsewhere}`) : null,
    ]);
  }
}

export const otherNode = (request, node) => (request.node === node ? null : request.node);
