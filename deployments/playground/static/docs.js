// Shows the server's OpenAPI schema in Swagger UI.

import { withKey } from "./access.js";
import { authorization, getJson } from "./api.js";

// Swagger UI has a dark theme, which this class switches on.
const dark = matchMedia("(prefers-color-scheme: dark)");
const followTheme = () => document.documentElement.classList.toggle("dark-mode", dark.matches);
dark.addEventListener("change", followTheme);
followTheme();

const spec = await withKey(() => getJson("openapi.json"));
if (spec) {
  SwaggerUIBundle({
    dom_id: "#swagger",
    // Only the browser knows the address and the path prefix that a proxy gives the server.
    spec: { ...spec, servers: [{ url: new URL(".", location).href.slice(0, -1) }] },
    deepLinking: true,
    validatorUrl: null,
    requestInterceptor: (sent) => ({ ...sent, headers: { ...sent.headers, ...authorization() } }),
    showMutatedRequest: false, // It would put the key on the screen.
  });
}
