// Checks for exposure through the home's permissions and the sandbox settings.
import { existsSync, statSync } from 'node:fs'
import { join } from 'node:path'
import { MIN_SECRET_CHARS, TokenRepository } from '../../auth/token-repository.ts'
import { formatCliCommand } from '../../utils/package.ts'
import { getConfigPath, getPanelConfigPath } from '../../config/layers.ts'
import { loadConfig } from '../../config/load.ts'
import { SECRET_KEYS } from '../../config/schema.ts'
import { quoteShellWord } from '../format.ts'
import { readStoreRows } from '../store-access.ts'
import { getTokenState } from '../commands/token.ts'
import { createFailure, createNote, createPass, createWarning, type CheckContext } from './finding.ts'

export function checkHome({ home: path }: CheckContext) {
  const mode = statSync(path, { throwIfNoEntry: false })?.mode ?? 0
  const fix = `Run: chmod 700 ${quoteShellWord(path)}`
  if (mode & 0o002) return createFailure(`Any user can write ${path}, and so become an admin.`, fix)
  return mode & 0o077 ? createWarning(`Other users can open ${path}.`, fix) : createPass(path)
}

export function checkSecrets({ home }: CheckContext) {
  const { config, sources } = loadConfig({ home, env: {} })
  if (config.sandboxBackend !== 'dsh') return []
  const isHash = (key: string, value: string) => key.startsWith('authToken') && value.startsWith('sha256:')
  const values: Record<string, unknown> = { ...config, webhooks: config.webhooks.map(({ secret }) => secret) }
  return SECRET_KEYS.filter((key) =>
    [values[key]].flat().some((value) => typeof value === 'string' && !isHash(key, value)),
  ).map((key) =>
    createWarning(
      `${key === 'webhooks' ? "A webhook's secret" : key} is in ${sources[key] === 'panel' ? getPanelConfigPath(home) : getConfigPath(home)}, which agents can read.`,
      key.startsWith('authToken')
        ? `Use \`${formatCliCommand('token create NAME')}\`, or write it as sha256:HEX.`
        : `Pass it as a credential of system units: \`${formatCliCommand('service install --system --dsh --credential NAME=FILE')}\`.`,
    ),
  )
}

export function checkTokenLength({ config }: CheckContext) {
  const tokens = [config.authToken ?? [], config.authTokens].flat()
  if (tokens.every((token) => token.startsWith('sha256:') || token.length >= MIN_SECRET_CHARS)) return []
  const warning = createWarning(
    `A token in the config has fewer than ${MIN_SECRET_CHARS} characters, and could be guessed.`,
    `Replace it with one from \`${formatCliCommand('token create NAME')}\`.`,
  )
  return [{ check: 'tokens', ...warning }]
}

/** `systemd-run --user` asks the user's service manager to start a process outside any sandbox. */
export function checkUserManager({ config }: CheckContext) {
  const socket = join(process.env.XDG_RUNTIME_DIR || `/run/user/${process.getuid?.()}`, 'systemd/private')
  if (config.sandboxBackend !== 'dsh' || !existsSync(socket)) return []
  return createWarning(
    "This user's service manager is running. An agent that connects to it can run a command outside its sandbox.",
    `To enforce a sandbox limit, use system units, which hide it: \`${formatCliCommand('service install --system --dsh')}\`.`,
  )
}

export function checkWebUi({ status, config }: CheckContext) {
  if (!status?.host.web || (config.sandboxBackend !== 'dsh' && config.sandboxNetwork !== 'host')) return []
  return [
    createWarning(
      "dsh's web UI has a loopback API with no login. An agent can call it, and so bypass any sandbox limit.",
      'Run dsh without it (`up` without --web) to enforce a sandbox limit.',
    ),
  ]
}

export async function checkTokenExposure({ home, config }: CheckContext) {
  if (config.sandboxBackend !== 'dsh') return []
  const tokens = await readStoreRows((store) => new TokenRepository(store, home).list())
  const activeTokens = tokens.filter((token) => getTokenState(token) === 'active')
  const privilegedTokens = activeTokens.filter(
    ({ scopes, maxSandbox = config.maxSandbox }) =>
      scopes.includes('admin') || maxSandbox === 'danger-full-access',
  )
  const fileAccessNote = createNote(
    "With sandboxBackend: dsh, agents can read all of this user's files, and connect to any port or socket.",
    'Remove that key, or run the sidecar as a dedicated user that has no other secrets.',
  )
  const privacyNote = createNote(
    "One token's agents can read other tokens' tasks from the home and from dsh's logs.",
    'To isolate clients from each other, run a separate sidecar as a separate user for each.',
  )
  const findings = [
    { check: 'reads', ...fileAccessNote },
    activeTokens.length > 0 &&
      createNote(
        "Agents can read a token that a client stores in this user's files.",
        `For clients on this machine, use \`${formatCliCommand('connect CLIENT --stdio')}\`.`,
      ),
    privilegedTokens.length > 0 &&
      createWarning(
        `An agent that reads one of these gains admin or full access: ${privilegedTokens.map(({ name }) => name).join(', ')}.`,
        "Keep them out of this user's files, or revoke them.",
      ),
    activeTokens.length > 1 && { check: 'privacy', ...privacyNote },
  ]
  return findings.filter((finding) => finding !== false)
}
