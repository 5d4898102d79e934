// One small time plot. Unknown values and missed readings are breaks in the line.

import { el, percentWidth, setList, setText, update } from "./dom.js";
import { UNKNOWN, count, joined, roundUp, shortTime } from "./format.js";

export const WINDOW_S = 300;
const BREAK_S = 5;
const SIZE = 1000;
const SVG = "http://www.w3.org/2000/svg";
// The floor of a logarithmic scale, in seconds, and the most lines across it.
const SMALLEST = 0.001;
const MAX_TICKS = 6;

export class Plot {
  #title = el("h2", "clip");
  #value = el("strong", "value");
  #note = el("p", "muted note");
  #ticks = el("span", "ticks");
  #key = el("span", "key");
  #ends = [el("span"), el("span")];
  #blank = el("span", "blank");
  #cursor = el("span", "cursor");
  #marks = el("span");
  #area = el("div", "area");
  #svg = document.createElementNS(SVG, "svg");
  // As shares of the width: where the pointer is, and where it was pressed.
  #pointer = null;
  #pressed = null;
  #view = null;

  // `format` writes a value. `scale` has a fixed `max`, or `isLog`, or else follows the data.
  // `onRange` gets the times between which the pointer was dragged.
  constructor(format, scale = {}, onRange = null) {
    Object.assign(this, { format, scale });
    this.#svg.setAttribute("viewBox", `0 0 ${SIZE} ${SIZE}`);
    this.#svg.setAttribute("preserveAspectRatio", "none");
    this.#svg.setAttribute("aria-hidden", "true");
    const area = this.#area;
    area.append(this.#ticks, this.#marks, this.#svg, this.#blank, this.#cursor);
    const header = el("header", "", this.#title, this.#value);
    const ends = el("div", "ends", ...this.#ends);
    this.node = el("article", "card plot", header, this.#note, area, ends, this.#key);
    const on = (type, act) =>
      area.addEventListener(type, (event) => {
        const box = area.getBoundingClientRect();
        act(Math.min(Math.max((event.clientX - box.left) / box.width, 0), 0.9999), event);
        this.draw(this.#view);
      });
    on("pointermove", (share) => (this.#pointer = share));
    on("pointerleave", () => (this.#pointer = this.#pressed = null));
    if (!onRange) return;
    area.classList.add("zoomable");
    area.title = "Click or drag to choose a time range";
    on("pointerdown", (share, { button, pointerId, pointerType }) => {
      // A finger reads the plot, or scrolls the page.
      if (button || pointerType === "touch") return;
      area.setPointerCapture(pointerId);
      this.#pointer = this.#pressed = share;
    });
    on("pointerup", (share) => {
      if (this.#pressed === null) return;
      const times = [this.#pressed, share].map((one) => this.#timeAt(one));
      this.#pressed = null;
      onRange(Math.min(...times), Math.max(...times));
    });
  }

  // Lets the plot take the focus, and the arrow keys move from point to point.
  withKeys() {
    Object.assign(this.#area, { tabIndex: 0, role: "group" });
    this.#area.addEventListener("keydown", (event) => this.#step(event));
    this.#area.addEventListener("focus", () => (this.#note.ariaLive = "polite"));
    this.#area.addEventListener("blur", () => {
      this.#note.ariaLive = this.#pointer = null;
      this.draw(this.#view);
    });
    return this;
  }

  // Each of `series` is {style, label, points}, and each point {time, value}. On an axis that is
  // not of time, a point also has a `name`. Each of `marks` is {time, label, title}.
  draw(view) {
    this.#view = view;
    const { title, value, note, blank = "", series, now, span, breakAfter = BREAK_S } = view;
    const shown = series.map((one) => ({
      ...one,
      points: one.points.filter(({ time }) => time >= now - span),
    }));
    const values = shown
      .flatMap(({ points }) => points.map((point) => point.value))
      .filter((v) => v != null);
    const { y, ticks } = this.scale.isLog ? logScale(values) : linearScale(values, this.scale.max);
    const x = (time) => Math.min(1 - (now - time) / span, 1);
    const place = (point) =>
      `${(x(point.time) * SIZE).toFixed(1)} ${((1 - y(point.value)) * SIZE).toFixed(1)}`;
    const width = (view.barWidth / span) * SIZE;
    const draw = (one) =>
      one.style.includes("columns") ? columns(one, place, width) : paths(one, place, breakAfter);
    update(this.#svg, shown.flatMap(draw));
    setText(this.#title, title);
    if (this.#area.role) this.#area.ariaLabel = title;
    const placed = (view.marks ?? []).map((one) => ({ ...one, time: percentWidth(x(one.time)) }));
    setList(this.#marks, placed, ({ time: left, label, title = "" }) => {
      const mark = el("span", "mark", label);
      [mark.style.left, mark.title] = [left, title];
      return mark;
    });
    setText(this.#value, value);
    this.#value.classList.toggle("muted", value === UNKNOWN);
    const marks = ticks.map((tick) => [percentWidth(1 - y(tick)), this.#tickLabel(tick)]);
    setList(this.#ticks, values.length ? marks : [], ([top, label]) => {
      const tick = el("span", "scale", el("span", "", label));
      tick.style.top = top;
      return tick;
    });
    const key = view.hasKey ? series.map(({ style, label }) => [style, label]) : [];
    setList(this.#key, key, ([style, label]) => el("span", "clip", el("i", style), label));
    setText(this.#blank, values.length ? "" : blank);
    (view.ends ?? [`${span / 60} min ago`, "now"]).forEach((end, at) =>
      setText(this.#ends[at], end),
    );
    const pointed =
      this.#pointer === null ? null : this.#readAt(shown, this.#timeAt(this.#pointer));
    setText(this.#note, pointed?.text ?? note);
    this.#drawCursor(pointed && x(pointed.time));
  }

  // The ticks of a logarithmic scale are round in seconds, and would not be in minutes.
  #tickLabel(value) {
    return this.scale.isLog && value >= 1 ? `${count(value)} s` : this.format(value);
  }

  #step(event) {
    const { series, now, span } = this.#view;
    const known = series.flatMap(({ points }) => points.filter(({ value }) => value != null));
    const shares = known.map(({ time }) => 1 - (now - time) / span).sort((a, b) => a - b);
    const moves = {
      ArrowLeft: shares.findLast((share) => share < (this.#pointer ?? Infinity)),
      ArrowRight: shares.find((share) => share > (this.#pointer ?? -Infinity)),
      Home: shares[0],
      End: shares.at(-1),
    };
    if (!(event.key in moves) || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.#pointer = moves[event.key] ?? this.#pointer;
    this.draw(this.#view);
  }

  #drawCursor(nearest) {
    const ends = this.#pressed === null ? [nearest, nearest] : [this.#pressed, this.#pointer];
    this.#cursor.hidden = ends[0] === null;
    this.#cursor.style.left = percentWidth(Math.min(...ends));
    this.#cursor.style.width = percentWidth(Math.abs(ends[1] - ends[0]));
  }

  #timeAt(share) {
    return this.#view.now - (1 - share) * this.#view.span;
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
    const when = nearest.name ?? shortTime(nearest.labelTime ?? nearest.time);
    return { time: nearest.time, text: joined(when, ...readings) };
  }
}

function linearScale(values, fixedMax) {
  const max = fixedMax ?? roundUp(Math.max(...values, 0) || 1);
  return { y: (value) => value / max, ticks: [max] };
}

// Equal ratios are equal heights, so one outlier does not flatten the rest.
function logScale(values) {
  const known = values.length ? values.map((value) => Math.max(value, SMALLEST)) : [1];
  const [least, most] = [Math.min(...known), Math.max(...known)];
  const steps = [];
  for (let step = SMALLEST; steps.length < 2 || steps.at(-1) < most; step = roundUp(step * 1.5)) {
    if (step <= least) steps.length = 0;
    steps.push(step);
  }
  const log = (value) => Math.log(Math.max(value, SMALLEST) / steps[0]);
  const every = Math.ceil(steps.length / MAX_TICKS);
  // Every third step of 1, 2, 5 is a power of ten.
  const stride = every > 1 ? Math.ceil(every / 3) * 3 : 1;
  const ticks = steps.filter((step) => Math.round(3 * Math.log10(step)) % stride === 0);
  return { y: (value) => log(value) / log(steps.at(-1)), ticks };
}

// A point with no neighbour would be too small to see as part of a line, so it is a dot.
function paths({ style, points }, place, breakAfter) {
  const joins = (a, b) => a?.value != null && b?.value != null && b.time - a.time < breakAfter;
  const isDots = style.includes("dots");
  let [line, dots] = ["", ""];
  points.forEach((point, at) => {
    if (point.value == null) return;
    if (!isDots && joins(points[at - 1], point)) line += `L${place(point)}`;
    else if (!isDots && joins(point, points[at + 1])) line += `M${place(point)}`;
    else dots += `M${place(point)}h0`;
  });
  if (isDots) return [path(style, dots)];
  return [path(style, line), ...(dots ? [path(style.replace(/^\w+/, "dots"), dots)] : [])];
}

function columns({ style, points }, place, width) {
  const column = (point) =>
    `M${place(point)}m${-0.4 * width} 0h${0.8 * width}V${SIZE}h${-0.8 * width}z`;
  return [
    path(
      style,
      points
        .filter(({ value }) => value)
        .map(column)
        .join(""),
    ),
  ];
}

function path(style, steps) {
  const node = document.createElementNS(SVG, "path");
  node.setAttribute("class", style);
  node.setAttribute("d", steps);
  return node;
}
