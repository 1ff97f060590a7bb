// Reads numbers as people type them. A browser's own number field drops the comma of "0,5".

const DECIMAL = /^[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?$/i;
const THOUSANDS = /^[1-9]\d{0,2}([., '’_])\d{3}(\1\d{3})*$/;

/** NaN, if the text is no such number. Only a whole number can have separators of thousands. */
export function parseNumber(typed, { whole }) {
  const text = typed.normalize("NFKC").trim(); // Full-width digits and narrow spaces become plain.
  if (whole && THOUSANDS.test(text)) return Number(text.replace(/\D/g, ""));
  const number = DECIMAL.test(text) ? Number(text.replace(",", ".")) : NaN;
  return whole && !Number.isInteger(number) ? NaN : number;
}
