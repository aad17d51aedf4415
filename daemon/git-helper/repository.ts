// Reads a repository of the user or an agent, with plumbing commands that run nothing from its config.
import { isInside } from '../../shared/paths.ts'
import type { Commit, GitEvidence } from '../changes/types.ts'
import { decodePath } from './files.ts'
import { Git, type ObjectFormat } from './git.ts'
import { runWithTimeout } from './process.ts'

const STATE_TIMEOUT_MS = 10_000
const MAX_LISTED_COMMITS = 50

export interface Repository {
  top: string
  format: ObjectFormat
  /** For a linked worktree, its own files. Otherwise equal to `commonDirectory`. */
  gitDirectory: string
  commonDirectory: string
  /** Undefined before the first commit. */
  head: string | undefined
}

/** Returns undefined if git does not track `directory`. Rejects if git fails to read its repository. */
export async function findRepository(directory: string): Promise<Repository | undefined> {
  const git = new Git(directory)
  const queries = ['--show-toplevel', '--show-object-format', '--git-dir', '--git-common-dir']
  const output = await git
    .run(['rev-parse', '--path-format=absolute', ...queries, '--revs-only', 'HEAD'])
    .catch((error: Error) => {
      // git has no distinct exit code for a repository of another user.
      if (error.message.includes('safe.directory')) throw error
      return undefined
    })
  if (output === undefined) return undefined
  const [top = '', format, gitDirectory = '', commonDirectory = '', head] = decodePath(output).split('\n')
  if (!top || !isInside(directory, top) || (directory !== top && (await isIgnoredDirectory(git))))
    return undefined
  return { top, format: format as ObjectFormat, gitDirectory, commonDirectory, head }
}

async function isIgnoredDirectory(git: Git): Promise<boolean> {
  const match = await git.run(['check-ignore', '--no-index', '.'], { allowedExitCodes: [1] })
  return match !== '' && (await git.run(['ls-files'])) === ''
}

export interface GitState {
  head: string | null
  /** Null if HEAD is detached. */
  branch: string | null
  branches: Record<string, string>
  stashes: Commit[]
}

async function listCommits(git: Git, args: string[], input?: string): Promise<Commit[]> {
  const output = await git.run(['rev-list', '--format=%s', ...args], { input })
  return [...decodePath(`${output}\n`).matchAll(/^commit (\w+)\n(?!commit \w{40})(.*)/gm)].map(
    ([, commit = '', subject = '']) => ({ commit, subject: subject.slice(0, 200) }),
  )
}

/** Returns undefined if git cannot read the repository whose work tree is `top`. */
export function readGitState(top: string): Promise<GitState | undefined> {
  const git = new Git(top, { GIT_DIR: '.git' })
  const readState = async (): Promise<GitState> => {
    const format = '--format=%(HEAD) %(objectname) %(refname)'
    const output = await git.run(['for-each-ref', format, 'refs/heads', 'refs/stash'])
    const refs = [...decodePath(output).matchAll(/^(.) (\w+) refs\/heads\/(.+)/gm)]
    const [, , branchHead, branch = null] = refs.find(([, marker]) => marker === '*') ?? []
    return {
      head: branchHead ?? ((await git.run(['rev-parse', '--revs-only', 'HEAD'])) || null),
      branch,
      branches: Object.fromEntries(refs.map(([, , commit = '', name = '']) => [name, commit])),
      stashes: output.endsWith(' refs/stash') ? await listCommits(git, ['--walk-reflogs', 'refs/stash']) : [],
    }
  }
  return runWithTimeout(STATE_TIMEOUT_MS, readState).catch(() => undefined)
}

/** Returns undefined if nothing has changed since `before`. */
export async function compareGitState(top: string, before: GitState): Promise<GitEvidence | undefined> {
  const after = await readGitState(top)
  if (!after || JSON.stringify(after) === JSON.stringify(before)) return undefined
  const listTips = ({ head, branches }: GitState) => [head ?? [], Object.values(branches)].flat()
  const commits = await listCommits(
    new Git(top, { GIT_DIR: '.git' }),
    [`--max-count=${MAX_LISTED_COMMITS}`, '--ignore-missing', '--stdin', '--not', '--remotes'],
    [...listTips(after), ...listTips(before).map((commit) => `^${commit}`), ''].join('\n'),
  ).catch(() => [])
  const [oldBranches, newBranches] = [before, after].map(({ branches }) => new Map(Object.entries(branches)))
  const branches = Object.keys({ ...before.branches, ...after.branches })
    .map((name) => ({ name, from: oldBranches?.get(name) ?? null, to: newBranches?.get(name) ?? null }))
    .filter(({ from, to }) => from !== to)
  const subtractStashes = (a: GitState, b: GitState, status: 'added' | 'removed') =>
    a.stashes
      .filter(({ commit }) => !b.stashes.some((stash) => stash.commit === commit))
      .map((stash) => ({ ...stash, status }))
  const stashes = [...subtractStashes(after, before, 'added'), ...subtractStashes(before, after, 'removed')]
  const hasMovedHead = after.head !== before.head || after.branch !== before.branch
  return {
    ...(hasMovedHead && {
      head: { from: before.head, to: after.head, fromBranch: before.branch, toBranch: after.branch },
    }),
    ...(commits.length > 0 && { commits }),
    ...(branches.length > 0 && { branches }),
    ...(stashes.length > 0 && { stashes }),
  }
}
