import { hash } from 'node:crypto'
import { readFileSync } from 'node:fs'
import type { FastifyReply } from 'fastify'
import { getPackagePath, NAME } from '../utils/package.ts'

/** The script adds its styles as a constructed style sheet, which needs no `style-src`. */
const CONTENT_SECURITY_POLICY = [
  "default-src 'none'",
  "script-src 'self'",
  "connect-src 'self'",
  'img-src data:',
  "base-uri 'none'",
  "form-action 'none'",
  "frame-ancestors 'none'",
].join('; ')

/** Reads the script once, so that upgrading the package does not affect a running daemon. */
export function loadPanelPage() {
  const script = readFileSync(getPackagePath('dist/ui.js'))
  const scriptName = `app.js?v=${hash('sha256', script).slice(0, 16)}`
  return {
    /** The script's URL is relative, so that it works under any path prefix of a proxy. */
    sendDocument(reply: FastifyReply, requestUrl: string) {
      const directory = requestUrl.split('?')[0]?.endsWith('/') ? '' : 'ui/'
      return reply
        .type('text/html; charset=utf-8')
        .headers({ 'content-security-policy': CONTENT_SECURITY_POLICY, 'cache-control': 'no-store' })
        .send(
          `<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>${NAME}</title>
<script type="module" src="${directory}${scriptName}"></script>
<noscript>The panel requires JavaScript.</noscript>
</html>
`,
        )
    },
    sendScript: (reply: FastifyReply) =>
      reply
        .type('text/javascript; charset=utf-8')
        .header('cache-control', 'max-age=31536000, immutable')
        .send(script),
  }
}
