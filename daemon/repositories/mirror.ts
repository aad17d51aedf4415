import { globSync, mkdirSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { AppError, getErrorMessage } from '../../shared/errors.ts'
import { removeTree, tryListDirectory } from '../../shared/files.ts'
import { runProcess, runWithTimeout, type ProcessOptions } from '../git-helper/process.ts'
import { stripCredentials } from '../sandbox/credentials.ts'
import { quoteValue } from '../utils/parse.ts'

const GIT_TIMEOUT_MS = 30 * 60_000
/** The sidecar's secrets, and the variables that select another repository or log credentials. */
const OMITTED_VARIABLE =
  /^(DSH_SIDECAR_|DEEPSEEK_|GIT_(DIR|WORK_TREE|COMMON_DIR|INDEX_FILE|NAMESPACE|\w*OBJECT_DIRECTOR|TRACE|CURL_VERBOSE))/
const ENVIRONMENT = {
  LC_ALL: 'C',
  GIT_ALLOW_PROTOCOL: 'https:ssh:file',
  GIT_TERMINAL_PROMPT: '0',
  // A repository's `.lfsconfig` can name a server outside `allowedRepositories`.
  GIT_LFS_SKIP_SMUDGE: '1',
}
const SETTINGS = [
  'core.hooksPath=/dev/null',
  'core.fsmonitor=false',
  'submodule.recurse=false',
  'gc.autoDetach=false',
  'maintenance.autoDetach=false',
  'http.lowSpeedLimit=1',
  'http.lowSpeedTime=120',
]
const FETCH_LOCK_FILES = ['*.lock', 'refs/{remotes,tags}/**/*.lock', 'refs/requested.lock']

/**
 * A bare copy of a remote repository. The daemon runs git here, with the credentials of its user: no agent can
 * write a mirror or its work trees. The address is never stored in its config, which clones copy.
 */
export class Mirror {
  readonly #gitDirectory: string
  readonly #address: string

  constructor(gitDirectory: string, address: string) {
    this.#gitDirectory = gitDirectory
    this.#address = address
  }

  /** Returns the commit of `ref`, or undefined if the remote has none. Calls must not overlap. */
  async fetchCommit(ref: string): Promise<string | undefined> {
    const cwd = this.#gitDirectory
    mkdirSync(cwd, { recursive: true, mode: 0o700 })
    // A git process that was killed leaves its lock files.
    for (const path of globSync(FETCH_LOCK_FILES, { cwd })) rmSync(join(cwd, path), { force: true })
    await this.#readText(['init', '--quiet', '--bare', '--template='])
    const flags = ['--quiet', '--no-tags', '--no-write-fetch-head']
    const refspecs = ['+refs/heads/*:refs/remotes/origin/*', '+refs/tags/*:refs/tags/*']
    await this.#readText(['fetch', ...flags, '--prune', 'origin', ...refspecs])
    if (ref === 'HEAD' || ref.startsWith('refs/')) {
      if (!(await this.#findRemoteTip(ref))) return undefined
      await this.#readText(['fetch', ...flags, 'origin', `+${ref}:refs/requested`])
      return this.#findCommit(['refs/requested'])
    }
    const commitIds = /^[\da-f]{7,40}$/i.test(ref) ? [ref] : []
    return this.#findCommit([
      `refs/remotes/origin/${ref}`,
      `refs/tags/${ref}`,
      `refs/remotes/${ref}`,
      ...commitIds,
    ])
  }

  /** Returns undefined if `commit` has no file at `path`. */
  async readFile(commit: string, path: string): Promise<Buffer | undefined> {
    const [, type, objectId = ''] = (await this.#readText(['ls-tree', commit, '--', path])).split(/\s/)
    return type === 'blob' ? this.#runGit(['cat-file', 'blob', objectId]) : undefined
  }

  /** Replaces whatever is at `directory`, such as an interrupted checkout. */
  async createWorkTree(directory: string, commit: string): Promise<void> {
    await removeTree(directory)
    await this.#readText(['worktree', 'add', '--quiet', '--force', '--force', '--detach', directory, commit])
  }

  async updateWorkTree(directory: string, commit: string): Promise<void> {
    const args = [`--work-tree=${directory}`, 'checkout', '--quiet', '--force', '--detach', commit]
    await this.#runGit(args, { cwd: directory }, join(directory, '.git'))
  }

  /** Creates the remote branch `name`, or fast-forwards it if its tip is one of the commits after `base`. Returns false if it is at `commit` already. */
  async pushBranch(name: string, commit: string, base: string): Promise<boolean> {
    const ref = `refs/heads/${name}`
    const remoteTip = await this.#findRemoteTip(ref)
    if (remoteTip === commit) return false
    if (remoteTip && !(await this.#readText(['rev-list', commit, `^${base}`])).includes(remoteTip))
      throw new AppError(
        'conflict',
        `Nothing was pushed: the remote has a branch ${quoteValue(name)} with other commits. Choose another name.`,
      )
    if (tryListDirectory(join(this.#gitDirectory, 'lfs/objects')).length > 0)
      await this.#readText(['lfs', 'push', 'origin', ref])
    await this.#readText(['push', '--quiet', '--no-follow-tags', 'origin', `${commit}:${ref}`])
    return true
  }

  async deleteBranch(name: string): Promise<void> {
    await this.#readText(['update-ref', '-d', `refs/heads/${name}`])
  }

  async #findRemoteTip(ref: string): Promise<string | undefined> {
    const lines = (await this.#readText(['ls-remote', 'origin', ref])).split('\n')
    return lines.map((line) => line.split('\t')).find(([, name]) => name === ref)?.[0]
  }

  async #findCommit(names: string[]): Promise<string | undefined> {
    const input = Buffer.from(names.map((name) => `${name}^{commit}\n`).join(''))
    return /^\w+(?= commit )/m.exec(await this.#readText(['cat-file', '--batch-check'], { input }))?.[0]
  }

  async #readText(args: string[], options?: ProcessOptions): Promise<string> {
    return (await this.#runGit(args, options)).toString().trimEnd()
  }

  /** Throws `operation_failed` with git's message. */
  async #runGit(
    args: string[],
    options?: ProcessOptions,
    gitDirectory = this.#gitDirectory,
  ): Promise<Buffer> {
    const variables = Object.entries(process.env).filter(([name]) => !OMITTED_VARIABLE.test(name))
    const env = { ...Object.fromEntries(variables), ...ENVIRONMENT }
    const settings = [...SETTINGS, `remote.origin.url=${this.#address}`].flatMap((setting) => ['-c', setting])
    return runWithTimeout(GIT_TIMEOUT_MS, () =>
      runProcess('git', [`--git-dir=${gitDirectory}`, ...settings, ...args], { ...options, env }),
    ).catch((error: unknown) => {
      // The user's config can add a password to the address, with `insteadOf`.
      throw new AppError('operation_failed', stripCredentials(getErrorMessage(error)))
    })
  }
}
