// Paths are from the root of the checkout, where check-dashboard runs ESLint.
import js from "@eslint/js";
import globals from "globals";

const MARKUP_SINKS = ["innerHTML", "outerHTML", "insertAdjacentHTML", "setHTMLUnsafe", "write"];

export default [
  js.configs.recommended,
  { rules: { eqeqeq: "error", "no-var": "error", "prefer-const": "error" } },
  { files: ["scripts/**"], languageOptions: { globals: globals.node } },
  {
    files: ["crates/**"],
    languageOptions: { globals: globals.browser },
    rules: { "no-restricted-properties": ["error", ...MARKUP_SINKS.map((property) => ({ property }))] },
  },
];
