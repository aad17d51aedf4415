// File names can have any encoding, so git's input and output are latin1 strings: one character per byte.
import { mkdirSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { runProcess, type ProcessOptions } from './process.ts'

export type ObjectFormat = 'sha1' | 'sha256'
type GitOptions = Omit<ProcessOptions, 'cwd' | 'env'>

const USER_VARIABLE = /^(?!GIT_|SIDECAR_)|^GIT_(AUTHOR|COMMITTER|CONFIG_(GLOBAL|SYSTEM|NOSYSTEM))/

const BASE_ENVIRONMENT = {
  ...Object.fromEntries(Object.entries(process.env).filter(([name]) => USER_VARIABLE.test(name))),
  LC_ALL: 'C',
  // A partial clone would fetch a missing object with a command that its config names.
  GIT_ALLOW_PROTOCOL: 'none',
  GIT_NO_LAZY_FETCH: '1',
}

/** An agent may have written the config and hooks of a repository. */
const SAFE_SETTINGS = [
  'core.hooksPath=/dev/null',
  'core.fsmonitor=false',
  'gc.auto=0',
  'maintenance.auto=false',
]

export const FALLBACK_IDENTITY = {
  GIT_AUTHOR_NAME: 'dsh-sidecar',
  GIT_AUTHOR_EMAIL: 'dsh-sidecar@localhost',
  GIT_COMMITTER_NAME: 'dsh-sidecar',
  GIT_COMMITTER_EMAIL: 'dsh-sidecar@localhost',
}

export const joinRecords = (records: string[]) => records.map((record) => `${record}\0`).join('')
export const splitRecords = (text: string) => text.split('\0').slice(0, -1)
export const getObjectFormat = (objectId: string): ObjectFormat =>
  objectId.length === 64 ? 'sha256' : 'sha1'

/** Runs git in one directory, with one environment. */
export class Git {
  readonly #cwd: string
  readonly #env: NodeJS.ProcessEnv
  readonly #settings: string[]

  constructor(cwd: string, env: NodeJS.ProcessEnv = {}, settings = SAFE_SETTINGS) {
    this.#cwd = cwd
    this.#env = env
    this.#settings = settings
  }

  extend(env: NodeJS.ProcessEnv, ...settings: string[]): Git {
    return new Git(env.GIT_WORK_TREE ?? this.#cwd, { ...this.#env, ...env }, [...this.#settings, ...settings])
  }

  readBytes(args: string[], options?: GitOptions): Promise<Buffer> {
    const settings = this.#settings.flatMap((setting) => ['-c', setting])
    const env = { ...BASE_ENVIRONMENT, ...this.#env }
    return runProcess('git', [...settings, ...args], { ...options, cwd: this.#cwd, env })
  }

  /** Resolves to the output without its last newline. */
  async run(args: string[], options?: GitOptions): Promise<string> {
    return (await this.readBytes(args, options)).toString('latin1').replace(/\n$/, '')
  }

  /** For a command with `-z`. */
  async readRecords(args: string[], options?: GitOptions): Promise<string[]> {
    return splitRecords(await this.run(args, options))
  }

  /** Passes `records` to a command with `-z`. Runs nothing if there are none. */
  async writeRecords(args: string[], records: string[]): Promise<void> {
    if (records.length > 0) await this.run(args, { input: joinRecords(records) })
  }
}

/** Creates a git directory that stores files byte for byte. It borrows the objects of `alternates`. */
export function createStore(directory: string, format: ObjectFormat, alternates: string[] = []): Git {
  for (const name of ['objects/info', 'refs', 'info']) mkdirSync(join(directory, name), { recursive: true })
  const files = {
    HEAD: 'ref: refs/heads/none',
    'info/attributes': '* -text -ident !working-tree-encoding !diff',
    config: [
      '[core]\nrepositoryFormatVersion=1\ncompression=1\nquotePath=false\nprotectNTFS=false',
      `splitIndex=false\nuntrackedCache=false\n[extensions]\nobjectFormat=${format}`,
    ].join('\n'),
    ...(alternates.length > 0 && { 'objects/info/alternates': alternates.join('\n') }),
  }
  for (const [name, content] of Object.entries(files)) writeFileSync(join(directory, name), `${content}\n`)
  return openStore(directory)
}

/** git reads no config but the store's, so no filter, hook or monitor can run. */
export function openStore(directory: string): Git {
  const env = { GIT_DIR: directory, GIT_CONFIG_GLOBAL: '/dev/null', GIT_CONFIG_NOSYSTEM: '1' }
  return new Git(directory, { ...env, ...FALLBACK_IDENTITY, GIT_WORK_TREE: directory }, [
    'core.attributesFile=/dev/null',
    'core.excludesFile=/dev/null',
  ])
}
