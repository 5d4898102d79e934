// What the page shows is in its address, so that a link, a reload and Back all work. It is all in
// the fragment, which no server or proxy sees.

export const FILTERS = ["since", "until", "tenant", "runs", "show", "order", "id", "session"];
const KEYS = ["request", "incident", "node", ...FILTERS];
// A token may hold an & that nobody escaped, so it ends only at one of our own keys.
const TOKEN = new RegExp(`(?:^|&)token=(.*?)(?=&(?:${KEYS.join("|")})=|$)`);

const listeners = [];
const tokenListeners = [];
// Each of KEYS, as a string that is empty if it is not set.
export let view = parse(location.hash.slice(1).replace(TOKEN, ""));
let shownNode = "";
// It goes in each of the page's entries in the tab's history. There it survives a reload, and the
// app's own pages cannot read it, as they could read session storage.
export let keptToken = history.state?.token ?? null;

export function keepToken(token) {
  keptToken = token;
  setAddress(location.href);
}

export function setAddress(address, { push = false } = {}) {
  history[push ? "pushState" : "replaceState"]({ token: keptToken }, "", address);
}

// `listener` gets the view before the change, and whatever `go` was given as `cause`.
export const onNavigate = (listener) => listeners.push(listener);

export function onToken(listener) {
  tokenListeners.push(listener);
  takeToken();
}

// Links to a request or an incident name the node, for a reader behind a load balancer.
export function setShownNode(name) {
  shownNode = name;
}

export function addressOf(changes) {
  const next = { ...view, ...changes };
  if (!("node" in changes) && (next.request || next.incident || next.node)) next.node = shownNode;
  const set = KEYS.filter((key) => next[key]).map((key) => [key, next[key]]);
  const fragment = String(new URLSearchParams(set)).replaceAll("%3A", ":");
  return `${location.origin}${location.pathname}${location.search}${fragment && `#${fragment}`}`;
}

export function go(changes, { replace = false, cause = {} } = {}) {
  const address = addressOf(changes);
  setAddress(address, { push: !replace && address !== location.href });
  follow(cause);
}

function follow(cause) {
  const before = view;
  view = parse(location.hash.slice(1));
  for (const listener of listeners) listener(before, cause);
}

function parse(fragment) {
  const values = new URLSearchParams(fragment);
  return Object.fromEntries(KEYS.map((key) => [key, values.get(key)?.trim() ?? ""]));
}

function takeToken() {
  const fragment = location.hash.slice(1);
  const token = TOKEN.exec(fragment)?.[1];
  if (token === undefined) return;
  const rest = fragment.replace(TOKEN, "").replace(/^&/, "");
  setAddress(`${location.pathname}${location.search}${rest && `#${rest}`}`);
  for (const listener of tokenListeners) listener(token);
}

addEventListener("hashchange", () => {
  keepToken(keptToken);
  takeToken();
  follow({});
});
