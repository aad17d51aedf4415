import type { Sandbox } from '../../../shared/sessions.ts'
import type { Grant, Scope } from '../../auth/caller.ts'
import type { Token, TokenRepository } from '../../auth/token-repository.ts'
import type { Config } from '../../config/schema.ts'
import { AppError } from '../../../shared/errors.ts'
import { formatCliCommand } from '../../utils/package.ts'
import { quoteValue } from '../../utils/parse.ts'

export interface TokenOptions {
  name?: string
  root?: string[]
  maxSandbox?: Sandbox
  rotate?: boolean
}

const SCOPE_DESCRIPTIONS: Record<Scope, string> = {
  read: "read its own tasks and sessions, and users' sessions in its roots",
  run: 'start, steer, cancel and apply tasks',
  approve: "answer its tasks' questions and approvals",
  admin: "see and do everything, other tokens' work included",
}

const SANDBOX_DESCRIPTIONS: Record<Sandbox, string> = {
  'read-only': 'its agents write nothing',
  'workspace-write': "its agents write only in a task's directory",
  'danger-full-access': 'its agents may read and write anything that this user can',
}

const READ_DESCRIPTIONS: Record<Config['sandboxBackend'], string> = {
  namespace: 'read only those roots, system directories, toolchains and sandboxReadPaths',
  dsh: 'can read whatever this user can',
}

/**
 * Creates or rotates a token. If the default name is taken, creates one with a numeric suffix: the existing
 * secret cannot be shown again, and rotating it would disconnect its client.
 */
export async function issueToken(
  tokens: TokenRepository,
  client: string,
  { name: requestedName, root, maxSandbox, rotate }: TokenOptions,
) {
  const baseName = requestedName ?? client
  if (rotate) {
    if (!tokens.findByName(baseName)) {
      throw new AppError(
        'not_found',
        `No token in use is named ${quoteValue(baseName)}. Omit --rotate to create one, or see: ${formatCliCommand('token list')}`,
      )
    }
    const secret = await tokens.rotate(baseName)
    return {
      secret,
      token: tokens.findByName(baseName) as Token,
      note: 'Its previous secret is now invalid; its tasks and sessions are kept.',
    }
  }
  if (requestedName !== undefined && tokens.findByName(requestedName)) {
    throw new AppError(
      'conflict',
      `A token named "${requestedName}" exists. Add --rotate to replace its secret, or choose another name.`,
    )
  }
  let name = baseName
  for (let suffix = 2; tokens.findByName(name); suffix++) name = `${baseName}-${suffix}`
  const existingToken = tokens.findByName(baseName)
  const secret = await tokens.create({
    name,
    scopes: existingToken?.scopes,
    roots: root ?? existingToken?.roots,
    repositories: existingToken?.repositories,
    maxSandbox: maxSandbox ?? existingToken?.maxSandbox,
  })
  const note =
    existingToken &&
    `The token "${baseName}" exists and is unchanged, so a second token was created. To replace its secret and keep its tasks, use --rotate; to revoke it, run \`${formatCliCommand(`token revoke ${baseName}`)}\`.`
  return { secret, token: tokens.findByName(name) as Token, note }
}

/** `fallback` holds the daemon's values for a grant without `roots` or `maxSandbox`. */
export function describePermissions(
  grant: Grant,
  fallback: Required<Pick<Grant, 'roots' | 'maxSandbox'>>,
  sandboxBackend: Config['sandboxBackend'],
): string[] {
  const sandboxLimit = grant.maxSandbox ?? fallback.maxSandbox
  const readAccess = sandboxLimit === 'danger-full-access' ? '' : `, and ${READ_DESCRIPTIONS[sandboxBackend]}`
  const describeSource = (value: unknown) => (value ? '' : " (the daemon's setting)")
  return [
    ...grant.scopes.map((scope) => SCOPE_DESCRIPTIONS[scope]),
    `work in ${(grant.roots ?? fallback.roots).join(', ')}${describeSource(grant.roots)}`,
    `use sandboxes up to ${sandboxLimit}${describeSource(grant.maxSandbox)}: ${SANDBOX_DESCRIPTIONS[sandboxLimit]}${readAccess}`,
  ]
}
