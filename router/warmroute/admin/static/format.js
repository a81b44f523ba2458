const NONE = "–";
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en");

export const count = (value) => whole.format(value);
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const tokens = (value) => short.format(value).replace("K", "k");
export const percent = (share) => (Number.isFinite(share) ? `${(share * 100).toFixed(1)}%` : NONE);
export const rate = (value) => (value == null ? NONE : value.toFixed(1));
export const cachedShare = (totals) =>
  totals.uncached_share == null ? null : 1 - totals.uncached_share;

export function money(value) {
  const digits = value > 0 && value < 0.1 ? (value < 0.01 ? 4 : 3) : 2;
  return `$${value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

export function energy(wh) {
  if (wh >= 1000) return `${short.format(wh / 1000)} kWh`;
  return wh > 0 && wh < 1 ? `${short.format(wh * 1000)} mWh` : `${short.format(wh)} Wh`;
}

export function seconds(value) {
  if (value == null) return NONE;
  return value < 1 ? `${Math.round(value * 1000)} ms` : `${value.toFixed(1)} s`;
}

export const clock = (time, exact) =>
  new Date(time * 1000).toLocaleTimeString([], {
    hour: "2-digit",
    minute: "2-digit",
    second: exact ? "2-digit" : undefined,
  });

export function ago(time) {
  const minutes = Math.floor((Date.now() / 1000 - time) / 60);
  if (minutes < 1) return "just now";
  return minutes < 60 ? `${minutes} min ago` : `${Math.floor(minutes / 60)} h ago`;
}
