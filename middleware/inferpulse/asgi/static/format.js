// Numbers as people read them. A value that is not known is never shown as 0.

export const UNKNOWN = "unknown";
const MAX_ITEMS = 8;

const known =
  (format) =>
  (value, otherwise = UNKNOWN) =>
    value == null ? otherwise : format(value);
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const two = (number) => String(number).padStart(2, "0");

export const count = known((value) => whole.format(value));
export const gibibytes = known((bytes) => `${(bytes / 2 ** 30).toFixed(1)} GiB`);

export const percent = known((ratio) => {
  const rounded = Math.round(ratio * 100);
  if (rounded === 0 && ratio > 0) return "<1%";
  return rounded === 100 && ratio < 1 ? ">99%" : `${rounded}%`;
});

export const duration = known((seconds) => {
  if (seconds > 0 && seconds < 0.001) return "<1 ms";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  return seconds < 6000 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
});

export function roughDuration(seconds) {
  const [size, unit] = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
  ].find(([one]) => seconds >= 2 * one) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

export function timeOfDay(unix) {
  const date = new Date(unix * 1000);
  return [date.getHours(), date.getMinutes(), date.getSeconds()].map(two).join(":");
}

export function dateAndTime(unix) {
  const date = new Date(unix * 1000);
  return `${date.getFullYear()}-${two(date.getMonth() + 1)}-${two(date.getDate())} ${timeOfDay(unix)}`;
}

export const words = (code) => String(code).replaceAll("_", " ");
export const shortId = (id) => id.slice(0, 8);
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function eventData(data) {
  const show = (value) => {
    if (typeof value === "number") return Number.isInteger(value) ? value : +value.toPrecision(3);
    if (Array.isArray(value) && value.length > MAX_ITEMS) {
      return `${JSON.stringify(value.slice(0, MAX_ITEMS))} and ${value.length - MAX_ITEMS} more`;
    }
    return typeof value === "string" ? value : JSON.stringify(value);
  };
  return Object.entries(data)
    .filter(([, value]) => value != null)
    .map(([name, value]) => `${name}=${show(value)}`)
    .join("  ");
}

// The smallest of 1, 2, 5, 10, 20… that is at least `value`.
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((step) => step * power >= value * (1 - 1e-9));
}
