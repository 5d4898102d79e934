// Numbers as people read them. A value that is not known is never shown as 0.

export const UNKNOWN = "unknown";
export const NOT_KNOWN = "–";
const MAX_ITEMS = 8;
// `client_id` is easily taken for who the caller is.
const FIELD_NAMES = new Map([["client_id", "caller’s request id"]]);

const known =
  (format) =>
  (value, otherwise = UNKNOWN) =>
    value == null ? otherwise : format(value);
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const two = (number) => String(number).padStart(2, "0");

export const count = known((value) => whole.format(value));
export const gibibytes = known((bytes) => `${(bytes / 2 ** 30).toFixed(1)} GiB`);

export const energy = known((joules) =>
  joules < 10_000 ? `${joules.toFixed(1)} J` : `${whole.format(joules / 1000)} kJ`,
);

export const percent = known((ratio) => {
  const rounded = Math.round(ratio * 100);
  if (rounded === 0 && ratio > 0) return "<1%";
  return rounded === 100 && ratio < 1 ? ">99%" : `${rounded}%`;
});

export const duration = known((seconds) => {
  if (seconds > 0 && seconds < 0.001) return "<1 ms";
  if (seconds > 0 && seconds < 0.00995) return `${+(seconds * 1000).toFixed(1)} ms`;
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

// Times are in this computer's zone, which each one names. Its offset may differ by the date.
export function zone(unix) {
  const minutes = -new Date(unix * 1000).getTimezoneOffset();
  const size = Math.abs(minutes);
  const offset = `${Math.floor(size / 60)}${size % 60 ? `:${two(size % 60)}` : ""}`;
  return minutes ? `UTC${minutes > 0 ? "+" : "−"}${offset}` : "UTC";
}

// As a `datetime-local` input holds it.
export function localTime(unix) {
  const date = new Date(unix * 1000);
  const day = `${date.getFullYear()}-${two(date.getMonth() + 1)}-${two(date.getDate())}`;
  return `${day}T${[date.getHours(), date.getMinutes(), date.getSeconds()].map(two).join(":")}`;
}

export const dateAndTime = (unix) => `${localTime(unix).replace("T", " ")} ${zone(unix)}`;

// With its date, unless that is today.
export function shortTime(unix) {
  const today = localTime(Date.now() / 1000).slice(0, 10);
  return dateAndTime(unix).replace(`${today} `, "");
}

export const withoutDate = (text) => text.replace(/^\d+-\d+-\d+ /, "");

// The two ends of a range, with its date and its zone said once if they are the same.
export function rangeEnds(start, end) {
  const [first, last] = [shortTime(start), shortTime(end)];
  const isOneDay = localTime(start).slice(0, 10) === localTime(end).slice(0, 10);
  const bare = zone(start) === zone(end) ? first.replace(/ UTC.*/, "") : first;
  return [bare, isOneDay ? withoutDate(last) : last];
}

export const words = (code) => String(code).replaceAll("_", " ");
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
    .map(([name, value]) => `${FIELD_NAMES.get(name) ?? name}=${show(value)}`)
    .join("  ");
}

// The smallest of 1, 2, 5, 10, 20… that is at least `value`.
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((step) => step * power >= value * (1 - 1e-9));
}
