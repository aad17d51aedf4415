import { spawnSync } from 'node:child_process'
import { userInfo, type UserInfo } from 'node:os'
import { AppError } from '../../../shared/errors.ts'
import { quoteValue } from '../../utils/parse.ts'

type Account = Omit<UserInfo<string>, 'shell'>

/** Resolves the user of system units. Never defaults to root, because agents get that user's permissions. */
export function resolveAccount(name: string | undefined): Account {
  const currentUser = userInfo()
  const targetName = name ?? (currentUser.uid === 0 ? process.env.SUDO_USER : currentUser.username)
  if (!targetName || (!name && targetName === 'root'))
    throw new AppError('invalid_input', 'Agents would run as root. Pass their user with --run-as.')
  if (targetName === currentUser.username) return currentUser

  const entry = spawnSync('getent', ['passwd', '--', targetName], { encoding: 'utf8' })
  if (entry.status !== 0)
    throw new AppError(
      'not_found',
      `There is no user ${quoteValue(targetName)}. Create one with useradd --create-home.`,
    )
  if (currentUser.uid !== 0)
    throw new AppError('forbidden', `Only root can set up units for ${targetName}. Use sudo.`)
  const [username = '', , uid, gid, , homedir = ''] = entry.stdout.trim().split(':')
  return { username, uid: Number(uid), gid: Number(gid), homedir }
}

/**
 * Runs `action` with the effective ids and HOME of `account`, so that it reads that user's config, creates
 * directories owned by that user, and gets the same permission errors as the service.
 */
export async function runAsAccount<T>(account: Account | undefined, action: () => Promise<T>): Promise<T> {
  if (!account || account.uid === process.geteuid?.()) return action()
  const { env } = process
  const [savedEnv, gid, groups] = [{ ...env }, process.getegid?.() ?? 0, process.getgroups?.() ?? []]
  for (const name of ['XDG_STATE_HOME', 'XDG_CACHE_HOME']) delete env[name]
  Object.assign(env, { HOME: account.homedir, PATH: '/usr/local/bin:/usr/bin:/bin' })
  ;(process as { initgroups?: (user: string, group: number) => void }).initgroups?.(
    account.username,
    account.gid,
  )
  process.setegid?.(account.gid)
  process.seteuid?.(account.uid)
  try {
    return await action()
  } finally {
    process.seteuid?.(0)
    process.setegid?.(gid)
    process.setgroups?.(groups)
    Object.assign(env, savedEnv)
  }
}
