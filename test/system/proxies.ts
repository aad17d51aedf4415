// The real nginx and Caddy, on the shipped configs with only names, ports and paths changed.
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { getPackagePath } from '../../daemon/utils/package.ts'
import { ManagedProcess } from '../../scripts/harness/child.ts'
import { buildNginxLaunch } from '../../scripts/harness/nginx.ts'
import {
  findFreePort,
  removeDirectory,
  createScratchDirectory,
  writeFiles,
} from '../../scripts/harness/system.ts'
import { createTlsFetch, PUBLIC_HOSTNAME } from './tls.ts'

export interface ProxyOptions {
  /** The daemon's host and port, or the path of its socket. */
  upstream: string
  tls: { cert: string; key: string }
  editConfig?: (config: string) => string
}

const CONFIG_BUILDERS = {
  nginx: (directory: string, siteConfig: string, port: number) =>
    buildNginxLaunch(directory, siteConfig.replace('listen 443', `listen 127.0.0.1:${port}`)),
  caddy: (directory: string, siteConfig: string, port: number) => ({
    args: ['run', '--adapter', 'caddyfile', '--config', join(directory, 'config')],
    config: `{
        admin off
        auto_https off
        ocsp_stapling off
        default_bind 127.0.0.1
        # HTTP/3 would need the UDP port that findFreePort binds to reserve this port.
        servers {
          protocols h1 h2
        }
      }
      ${siteConfig.replace(`\n${PUBLIC_HOSTNAME} {`, `\nhttps://${PUBLIC_HOSTNAME}:${port} {`)}`,
  }),
}

export async function startProxy(
  kind: keyof typeof CONFIG_BUILDERS,
  { upstream, tls, editConfig = String }: ProxyOptions,
) {
  const [directory, port] = [createScratchDirectory(), await findFreePort()]
  const isNginx = kind === 'nginx'
  const siteConfig = readFileSync(getPackagePath('deploy', isNginx ? 'nginx.conf' : 'Caddyfile'), 'utf8')
    .replaceAll('sidecar.example.com', PUBLIC_HOSTNAME)
    .replace('/etc/ssl/dsh-sidecar/cert.pem', tls.cert)
    .replace('/etc/ssl/dsh-sidecar/key.pem', tls.key)
    .replace(
      '127.0.0.1:8090',
      upstream.startsWith('/') ? `${isNginx ? 'unix:' : 'unix/'}${upstream}` : upstream,
    )
  const { args, config } = CONFIG_BUILDERS[kind](directory, editConfig(siteConfig), port)
  writeFiles(directory, { config })

  const child = new ManagedProcess(kind)
  child.spawn({
    command: kind,
    args,
    cwd: directory,
    env: { PATH: `${process.env.PATH}:/usr/sbin`, HOME: directory },
  })
  const close = async () => {
    await child.stop()
    removeDirectory(directory)
  }
  const baseUrl = `https://${PUBLIC_HOSTNAME}:${port}/dsh`
  const fetch = createTlsFetch({ ca: tls.cert })
  await child
    .waitUntil(() => fetch(`${baseUrl}/healthz`).catch(() => false), 'it responded')
    .catch(async (error) => {
      await close()
      throw error
    })
  return { baseUrl, fetch, close }
}
