import { z } from 'zod'
import type { Sandbox } from '../../shared/sessions.ts'
import { AppError } from '../../shared/errors.ts'
import { isInsideAny } from '../../shared/paths.ts'
import type { Config } from '../config/schema.ts'

export const Scope = z.enum(['read', 'run', 'approve', 'admin'])
export type Scope = z.infer<typeof Scope>

export const DEFAULT_SCOPES: Scope[] = ['read', 'run', 'approve']

/** A token's stored permissions. `roots` and `maxSandbox` default to the daemon's config. */
export interface Grant {
  /** The owner id of tasks and sessions. */
  identity: string
  name: string
  scopes: Scope[]
  roots?: string[]
  maxSandbox?: Sandbox
  /** Globs that narrow `allowedRepositories`. A token with its own `roots` has no repository without them. */
  repositories?: string[]
  /** Contains the origins of the token's tasks with a `repository`. `Authenticator` sets it. */
  repositoryRoot?: string
}

/** An authenticated client, with its effective permissions. */
export interface Caller extends Required<Omit<Grant, 'repositories' | 'repositoryRoot'>> {
  grant: Grant
  /** Aborts when the token is revoked, rotated or expires. */
  signal: AbortSignal
}

export function createCaller(grant: Grant, config: Config, signal = new AbortController().signal): Caller {
  return {
    ...grant,
    roots: grant.roots ?? config.workspaceRoots,
    maxSandbox: grant.maxSandbox ?? config.maxSandbox,
    grant,
    signal,
  }
}

/** A token can be revoked or expire while its request is in progress. */
export function requireActiveToken({ signal }: Caller): void {
  if (signal.aborted)
    throw new AppError('forbidden', 'This token was revoked or has expired. Ask the operator for a new one.')
}

/** `admin` includes every other scope. */
export function hasScope(caller: Caller, scope: Scope): boolean {
  return caller.scopes.includes(scope) || caller.scopes.includes('admin')
}

export function requireScope(caller: Caller, scope: Scope, action: string): void {
  if (hasScope(caller, scope)) return
  throw new AppError(
    'forbidden',
    `${action} needs the scope "${scope}", and the token "${caller.name}" has only ${caller.scopes.join(', ')}. Ask the operator for a token with that scope.`,
  )
}

/** A caller's access filter, usable in a query. */
export interface Visibility {
  /** Null for an admin, who sees all owners. */
  owner: string | null
  /** The roots for tasks and sessions that a token owns. Null (unrestricted) for an admin token without `roots`. */
  ownedRoots: string[] | null
  /** The roots for sessions that a user created in dsh. */
  roots: string[]
}

export function getVisibility(caller: Caller): Visibility {
  const isAdmin = hasScope(caller, 'admin')
  return {
    owner: isAdmin ? null : caller.identity,
    ownedRoots:
      isAdmin && !caller.grant.roots ? null : caller.roots.concat(caller.grant.repositoryRoot ?? []),
    roots: caller.roots,
  }
}

/** The access rule for tasks and sessions. `owner` is null for a session created in dsh. `cwd` is a real path. */
export function canSee(
  caller: Caller,
  { owner, cwd, node }: { owner: string | null; cwd: string | undefined; node?: string | null },
): boolean {
  const visibility = getVisibility(caller)
  if (cwd === undefined) return false
  if (owner !== null && visibility.owner !== null && owner !== visibility.owner) return false
  // The workspaceRoots of this node do not apply to the directories of another.
  if (node && !caller.grant.roots) return true
  const roots = owner === null ? visibility.roots : visibility.ownedRoots
  return roots === null || isInsideAny(cwd, roots)
}
