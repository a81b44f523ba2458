const TOKEN = "warmroute-admin-token";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// The token lasts as long as the tab, and travels only in a header.
export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);

export async function get(path) {
  // A header carries bytes, which the router reads as UTF-8.
  const token = String.fromCharCode(
    ...new TextEncoder().encode(sessionStorage.getItem(TOKEN) ?? ""),
  );
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  let response, body;
  try {
    response = await fetch(`api/${path}`, { headers, signal: AbortSignal.timeout(10_000) });
    body = await response.json();
  } catch {
    throw new Refusal(0, "The router does not answer. Trying again.");
  }
  if (!response.ok) throw new Refusal(response.status, body.error);
  return body;
}
