// The admin token: from the URL's fragment or a prompt, and kept for this tab alone.

import { byId, setText } from "./dom.js";

const KEY = `inferpulse-token:${location.pathname}`;
const dialog = byId("token-dialog");
let token = null;
const waiting = [];

export async function currentToken() {
  if (token === null) {
    if (!dialog.open) dialog.showModal();
    await new Promise((resolve) => waiting.push(resolve));
  }
  return token;
}

export function refuseToken(refused) {
  if (refused !== token) return;
  token = null;
  withStorage((storage) => storage.removeItem(KEY));
  setText(byId("token-error"), "The node refused that token.");
}

function accept(text) {
  if (!/^[\x20-\x7e\xa0-\xff]+$/.test(text)) {
    setText(byId("token-error"), "That is empty, or has characters that a header cannot carry.");
    return;
  }
  token = text;
  withStorage((storage) => storage.setItem(KEY, text));
  byId("token-form").reset();
  dialog.close();
  for (const resolve of waiting.splice(0)) resolve();
}

function takeFromFragment() {
  const match = /^#token=(.*)$/.exec(location.hash);
  if (!match) return;
  history.replaceState(null, "", location.pathname + location.search);
  try {
    accept(decodeURIComponent(match[1]));
  } catch {
    accept(match[1]); // a bare % sign
  }
}

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // storage is switched off, so the token lasts until a reload
  }
}

token = withStorage((storage) => storage.getItem(KEY));
takeFromFragment();
addEventListener("hashchange", takeFromFragment);
byId("token-form").addEventListener("submit", (event) => {
  event.preventDefault();
  accept(byId("token").value.trim());
});
// Escape closes a dialog in browsers without `closedby`, and nothing works without the token.
dialog.addEventListener("close", () => token === null && !dialog.open && dialog.showModal());
