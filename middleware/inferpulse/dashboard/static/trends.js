// Requests, percentiles and attainment over the time range.

import { byId, setChildren } from "./dom.js";
import { UNKNOWN, count, duration, joined, percent, roughDuration } from "./format.js";
import { Plot } from "./plot.js";
import { TrendAxis } from "./trend_axis.js";

const PERCENTILES = { p50: "line", p90: "dashed other", p99: "dotted third" };
const MEASURES = {
  ttft_s: "First-token time",
  time_per_output_token_s: "Time per token",
  duration_s: "Total time",
};

export class Trends {
  #axis = new TrendAxis();
  #plots = new Map();

  // `total` is the summary of the whole range.
  draw(trend, total) {
    this.#axis.set(trend);
    const series = (...how) => this.#axis.series(...how);
    const interval = roughDuration(trend.interval_s);
    const shown = [
      this.#drawOne(count, {}, {
        title: "Ended requests",
        value: count(total.requests),
        note: joined(`per ${interval}`, `${count(total.unsuccessful)} unsuccessful`),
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
        this.#drawOne(duration, { isLog: true }, {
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
        this.#drawOne(percent, { max: 1 }, {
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

  #drawOne(format, scale, view) {
    if (!this.#plots.has(view.title))
      this.#plots.set(view.title, new Plot(format, scale, (from, to) => this.#axis.zoom(from, to)));
    const plot = this.#plots.get(view.title);
    plot.draw({ ...this.#axis.view, ...view });
    return plot.node;
  }
}
