// One small time plot. Unknown values and missed readings are breaks in the line.

import { el, percentWidth, setText } from "./dom.js";
import { UNKNOWN, joined, roundUp, timeOfDay } from "./format.js";

export const WINDOW_S = 300;
const BREAK_S = 5;
const SIZE = 1000;
const SVG = "http://www.w3.org/2000/svg";

export class Plot {
  #title = el("h2", "clip");
  #value = el("strong", "value");
  #note = el("p", "muted note");
  #top = el("span", "scale");
  #span = el("span");
  #blank = el("span", "blank");
  #cursor = el("span", "cursor");
  #svg = document.createElementNS(SVG, "svg");
  #pointer = null;
  #view = null;

  // `format` writes a value. Without a fixed `max`, the scale follows the data.
  constructor(format, max = null) {
    Object.assign(this, { format, max });
    this.#svg.setAttribute("viewBox", `0 0 ${SIZE} ${SIZE}`);
    this.#svg.setAttribute("preserveAspectRatio", "none");
    this.#svg.setAttribute("aria-hidden", "true");
    const area = el("div", "area", this.#svg, this.#top, this.#blank, this.#cursor);
    const ends = el("div", "ends", this.#span, el("span", "", "now"));
    this.node = el(
      "article",
      "card plot",
      el("header", "", this.#title, this.#value),
      this.#note,
      area,
      ends,
    );
    area.addEventListener("pointermove", (event) => {
      const box = area.getBoundingClientRect();
      this.#pointer = (event.clientX - box.left) / box.width;
      this.draw(this.#view);
    });
    area.addEventListener("pointerleave", () => {
      this.#pointer = null;
      this.draw(this.#view);
    });
  }

  // Each of `series` is {style, label, points}, and each point {time, value}.
  draw(view) {
    this.#view = view;
    const { title, value, note, blank, series, now, span } = view;
    const shown = series.map((one) => ({
      ...one,
      points: one.points.filter(({ time }) => time >= now - span),
    }));
    const values = shown
      .flatMap(({ points }) => points.map((point) => point.value))
      .filter((v) => v != null);
    const max = this.max ?? roundUp(Math.max(...values, 0) || 1);
    const x = (time) => Math.min(1 - (now - time) / span, 1);
    const place = (point) =>
      `${(x(point.time) * SIZE).toFixed(1)} ${((1 - point.value / max) * SIZE).toFixed(1)}`;
    this.#svg.replaceChildren(...shown.map((one) => path(one, place)));
    setText(this.#title, title);
    setText(this.#value, value);
    this.#value.classList.toggle("muted", value === UNKNOWN);
    setText(this.#top, values.length ? this.format(max) : "");
    setText(this.#blank, values.length ? "" : blank);
    setText(this.#span, `${span / 60} min ago`);
    const pointed =
      this.#pointer === null ? null : this.#readAt(shown, now - (1 - this.#pointer) * span);
    setText(this.#note, pointed?.text ?? note);
    this.#cursor.hidden = !pointed;
    if (pointed) this.#cursor.style.left = percentWidth(x(pointed.time));
  }

  #readAt(series, time) {
    const known = series.flatMap(({ label, points }) =>
      points.filter((point) => point.value != null).map((point) => ({ ...point, label })),
    );
    if (!known.length) return null;
    const nearest = known.reduce((a, b) =>
      Math.abs(a.time - time) <= Math.abs(b.time - time) ? a : b,
    );
    const readings = known
      .filter((point) => point.time === nearest.time)
      .map(({ label = "", value }) => `${label} ${this.format(value)}`.trim());
    return { time: nearest.time, text: joined(timeOfDay(nearest.time), ...readings) };
  }
}

function path({ style, points }, place) {
  let steps = "";
  let last = null;
  for (const point of points) {
    if (point.value != null) {
      const connected = style !== "dots" && last?.value != null && point.time - last.time < BREAK_S;
      steps += connected ? `L${place(point)}` : `M${place(point)}h0`;
    }
    last = point;
  }
  const node = document.createElementNS(SVG, "path");
  node.setAttribute("class", style);
  node.setAttribute("d", steps);
  return node;
}
