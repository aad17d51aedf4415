import { join } from 'node:path'

/** Wraps `siteConfig` so that nginx runs in the foreground, and writes only in `directory`. */
export function buildNginxLaunch(directory: string, siteConfig: string) {
  const temporaryPaths = ['client_body', 'proxy', 'fastcgi', 'uwsgi', 'scgi'].map(
    (kind) => `${kind}_temp_path ${kind};`,
  )
  return {
    args: ['-p', directory, '-e', 'stderr', '-c', join(directory, 'config')],
    config: `daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
      http {
        access_log off;
        ${temporaryPaths.join(' ')}
        ${siteConfig}
      }`,
  }
}
