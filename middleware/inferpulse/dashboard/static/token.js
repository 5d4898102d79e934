// The admin token: from the URL's fragment or a prompt, and kept for this tab alone.

import { keepToken, keptToken, onToken } from "./address.js";
import { byId, setText } from "./dom.js";

const dialog = byId("token-dialog");
const waiting = [];

export async function currentToken() {
  if (keptToken === null) {
    if (!dialog.open) dialog.showModal();
    await new Promise((resolve) => waiting.push(resolve));
  }
  return keptToken;
}

export function refuseToken(refused) {
  if (refused !== keptToken) return;
  keepToken(null);
  setText(byId("token-error"), "The node refused that token.");
}

function accept(text) {
  if (!/^[\x20-\x7e\xa0-\xff]+$/.test(text)) {
    setText(byId("token-error"), "That is empty, or has characters that a header cannot carry.");
    return;
  }
  keepToken(text);
  byId("token-form").reset();
  setText(byId("token-error"), "");
  dialog.close();
  for (const resolve of waiting.splice(0)) resolve();
}

onToken((text) => {
  try {
    accept(decodeURIComponent(text));
  } catch {
    accept(text); // a bare % sign
  }
});
byId("token-form").addEventListener("submit", (event) => {
  event.preventDefault();
  accept(byId("token").value.trim());
});
// Escape closes a dialog in browsers without `closedby`, and nothing works without the token.
dialog.addEventListener("close", () => keptToken === null && !dialog.open && dialog.showModal());
