// Values that last as long as this tab. With storage switched off, they last until a reload.

const keyOf = (name) => `inferpulse-${name}:${location.pathname}`;

export function recall(name) {
  try {
    return sessionStorage.getItem(keyOf(name));
  } catch {
    return null;
  }
}

export function remember(name, value) {
  try {
    if (value === null) sessionStorage.removeItem(keyOf(name));
    else sessionStorage.setItem(keyOf(name), value);
  } catch {
    // See above.
  }
}
