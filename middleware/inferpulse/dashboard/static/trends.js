// Requests, percentiles and attainment over the time range.

import { go } from "./address.js";
import { byId, setChildren } from "./dom.js";
import { isoTime } from "./filters.js";
import { UNKNOWN, count, duration, joined, percent, rangeEnds, roughDuration } from "./format.js";
import { Plot } from "./plot.js";

const PERCENTILES = { p50: "line", p90: "dashed other", p99: "dotted third" };
// A line goes on across intervals with no requests, up to this share of the range.
const LONGEST_GAP = 0.1;
const MEASURES = {
  ttft_s: "First-token time",
  time_per_output_token_s: "Time per token",
  duration_s: "Total time",
};

export class Trends {
  #interval = 1;
  #plots = new Map();

  // `total` is the summary of the whole range.
  draw({ points, interval_s: interval, oldest_at: oldest }, total) {
    this.#interval = interval;
    // Nothing is known of the time before history begins.
    const kept = points.filter(({ time }) => oldest !== null && time + interval > oldest);
    const series = (label, style, read) => ({
      label,
      style,
      points: kept
        .map((one) => ({ time: one.time + interval / 2, labelTime: one.time, value: read(one) }))
        .filter(({ value }) => value != null),
    });
    const [start, end] = [points[0]?.time ?? 0, (points.at(-1)?.time ?? 0) + interval];
    const axis = {
      now: end,
      span: end - start,
      breakAfter: Math.max(interval * 1.5, (end - start) * LONGEST_GAP),
      barWidth: interval,
      ends: rangeEnds(start, end),
    };
    const shown = [
      this.#drawOne(count, {}, axis, {
        title: "Ended requests",
        value: count(total.requests),
        note: joined(`per ${roughDuration(interval)}`, `${count(total.unsuccessful)} unsuccessful`),
        hasKey: true,
        blank: "None in this range",
        series: [
          series("all", "columns", (point) => point.requests),
          series("unsuccessful", "columns failing", (point) => point.unsuccessful),
        ],
      }),
    ];
    for (const [name, title] of Object.entries(MEASURES)) {
      const found = total.distributions[name];
      const [p50, p90, p99] = Object.keys(PERCENTILES).map((p) => `${p} ${duration(found[p])}`);
      shown.push(
        this.#drawOne(duration, { isLog: true }, axis, {
          title,
          value: found.count ? p50 : UNKNOWN,
          note: found.count ? joined(p90, p99) : "",
          blank: "No completed request has one",
          hasKey: true,
          series: Object.entries(PERCENTILES).map(([p, style]) =>
            series(p, style, (point) => point[name]?.[p]),
          ),
        }),
      );
    }
    if (total.met + total.missed) {
      const share = ({ met, missed }) => (met + missed ? met / (met + missed) : null);
      shown.push(
        this.#drawOne(percent, { max: 1 }, axis, {
          title: "Attainment",
          value: percent(share(total)),
          note: `${count(total.missed)} missed a target`,
          series: [series("on target", "line", share)],
        }),
      );
    }
    setChildren(byId("trends"), shown);
    byId("trends").hidden = false;
  }

  #drawOne(format, scale, axis, view) {
    if (!this.#plots.has(view.title))
      this.#plots.set(view.title, new Plot(format, scale, (from, to) => this.#zoom(from, to)));
    const plot = this.#plots.get(view.title);
    plot.draw({ ...axis, ...view });
    return plot.node;
  }

  #zoom(from, to) {
    const step = this.#interval;
    const [since, until] = [Math.floor(from / step), Math.floor(to / step) + 1];
    go({ since: isoTime(since * step), until: isoTime(until * step) });
  }
}
