import { closeSync, existsSync, mkdirSync, openSync } from 'node:fs'
import { delimiter, dirname, isAbsolute, join } from 'node:path'
import { getCacheDirectory } from '../../../bin/cache-dir.js'
import { expandPath, getSidecarHome } from '../../../shared/home.ts'
import { AppError, getErrno } from '../../../shared/errors.ts'
import { quoteValue } from '../../utils/parse.ts'
import { loadConfig, getStorePath, resolveRoots } from '../../config/load.ts'
import { SECRET_KEYS, type Config } from '../../config/schema.ts'
import { getListenAddress } from '../../http/listen.ts'
import { bracketIpv6 } from '../../http/origin-policy.ts'
import { MODEL_KEY } from '../../runtime/checks.ts'
import { ensureServingHome } from '../home.ts'
import { buildListenArgs, type ListenOptions } from '../options.ts'
import { getPackagePath } from '../../utils/package.ts'

export interface DeploymentOptions extends ListenOptions {
  dsh?: boolean
  web?: number
}

export type Deployment = Awaited<ReturnType<typeof planDeployment>>

/** Computes the unit settings from the user's config. Writes nothing. */
export async function planDeployment(
  { host, port, root, dsh, web }: DeploymentOptions,
  user: string | undefined,
  credentials: ReturnType<typeof parseCredential>[],
) {
  for (const path of [process.execPath, getPackagePath('bin/dsh-sidecar.js')]) {
    try {
      closeSync(openSync(path, 'r'))
    } catch {
      throw new AppError(
        'invalid_input',
        `${user ?? 'The service'} cannot read ${quoteValue(path)}. Install it where every user can, such as under /usr/local.`,
      )
    }
  }
  const home = getSidecarHome()
  const roots = root?.map((path) => expandPath(path))
  // Units do not inherit this environment, so it must not affect the socket address either.
  const { config } = loadConfig({ home, env: {}, flags: { host, port, workspaceRoots: roots } })
  const cache = getCacheDirectory()
  return {
    config,
    /** The user that system units run as. Undefined for user units. */
    user,
    credentials,
    credentialNames: credentials.map(([name]) => name),
    /** An IP address and port, or the path of a Unix socket. */
    listen: await getListenStream(config),
    serveArgs: buildListenArgs({ host, port, root: roots }),
    home,
    /** `XDG_CACHE_HOME`, or undefined for the default. */
    cacheHome: cache === getCacheDirectory({}) ? undefined : dirname(cache),
    writablePaths: [...new Set([home, dirname(getStorePath(home, config))])],
    /** Optional: the directory may not exist. */
    compileCache: join(cache, 'compiled'),
    dsh:
      dsh || web !== undefined
        ? { path: getAgentSearchPath(), args: web === undefined ? [] : [`--web=${web}`] }
        : undefined,
  }
}

/** Rejects unused credentials, which would silently leave the store unencrypted or a token undefined. */
export function rejectUnusedCredentials({ credentialNames: names, dsh, config }: Deployment): void {
  if (names.includes(MODEL_KEY) && !dsh)
    throw new AppError(
      'invalid_input',
      `Only the private dsh reads ${MODEL_KEY}. Add --dsh, or omit that credential.`,
    )
  // Receivers in the `webhooks` credential may reference any other credential.
  if (names.includes('webhooks')) return
  const keys = [MODEL_KEY, ...SECRET_KEYS]
  const unusedName = names.find(
    (name) => !keys.includes(name) && !config.webhooks.some(({ secretFile }) => secretFile === name),
  )
  if (unusedName === undefined) return
  throw new AppError(
    'invalid_input',
    `No service reads a credential named ${quoteValue(unusedName)}. Name it ${keys.join(', ')}, or as the secretFile of a webhook in config.yml.`,
  )
}

/** Creates the directories that the hardened daemon has no permission to create. */
export function prepareDirectories({ writablePaths, compileCache, config }: Deployment): void {
  ensureServingHome()
  resolveRoots(config)
  for (const directory of [...writablePaths, compileCache]) {
    try {
      mkdirSync(directory, { recursive: true, mode: 0o700 })
    } catch (error) {
      if (directory === compileCache) continue
      throw new AppError(
        'invalid_input',
        `Cannot create ${directory} (${getErrno(error)}). Grant the service's user write permission.`,
      )
    }
  }
}

/** Parses `NAME=FILE`. systemd reads the file, so the service's user needs no read permission. */
export function parseCredential(text: string): [name: string, path: string] {
  const [, name, file] = /^(\w[\w.-]*)=(.+)$/s.exec(text) ?? []
  if (!name || !file) {
    throw new AppError(
      'invalid_input',
      '--credential takes NAME=FILE, such as queuePersistKey=/etc/dsh-sidecar/key.',
    )
  }
  const path = expandPath(file)
  // The message omits the path, because it may be the secret itself.
  if (!existsSync(path))
    throw new AppError(
      'not_found',
      `--credential ${name} names no file. Write the secret to a file, and pass its path.`,
    )
  return [name, path]
}

async function getListenStream(config: Config): Promise<string> {
  const address = await getListenAddress(config)
  if ('path' in address) return address.path
  if (address.port === 0)
    throw new AppError('invalid_input', 'A socket unit needs a fixed port, not 0. Pass --port.')
  return `${bracketIpv6(address.host)}:${address.port}`
}

/** Agents need user-installed tools, which systemd's default PATH omits. */
function getAgentSearchPath(): string {
  const directories = [...(process.env.PATH ?? '').split(delimiter), dirname(process.execPath)]
  return [...new Set(directories.filter((directory) => isAbsolute(directory)))].join(delimiter)
}
