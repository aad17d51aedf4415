import { existsSync, lstatSync, mkdirSync, writeFileSync } from 'node:fs'
import { basename, dirname, join } from 'node:path'
import { readSmallFile } from '../../../shared/files.ts'
import { isInside, resolveSymlinks } from '../../../shared/paths.ts'
import type { MountTable, ResolvedMount } from '../mount-table.ts'
import { PathHandle } from '../path-handle.ts'
import { findGitLocations, type GitLocations } from './discovery.ts'
import { createCommondir, retainPlaceholder } from './placeholders.ts'
import { listProtectedPaths, type ProtectedPath } from './protected-paths.ts'
import { findSafeConfig, quarantineConfig, quarantineRepository } from './quarantine.ts'

/** Each takes about five mounts, and bubblewrap accepts 9,000 arguments. */
const MAX_REPOSITORY_COUNT = 400
/** Builds clone into these directories and delete them again, which a mount would prevent. */
const BUILD_DIRECTORIES = [
  ['node_modules', '.venv', 'venv', '.tox', 'site-packages', '__pycache__', '.cache', '.terraform'],
  ['build', '.build', '_build', '_deps', 'deps', 'target'],
].flat()

const CREATORS = {
  config: (path: string) => writeFileSync(path, '', { flag: 'wx' }),
  directory: mkdirSync,
  commondir: createCommondir,
}

/** The user's repositories: those that existed when the task first ran a command. */
interface Inventory extends GitLocations {
  startedAt: number
}

/** Keeps an agent from installing git hooks or git config below the protected roots. */
export class GitProtection {
  readonly mounts: ResolvedMount[] = []
  readonly #table: MountTable
  readonly #roots: string[]
  readonly #inventory: Inventory
  /** The content of each protected config file when the sandbox started. */
  readonly #configTexts = new Map<string, string>()
  readonly #releasePlaceholders: (() => void)[] = []

  private constructor(table: MountTable, roots: string[], inventory: Inventory) {
    this.#table = table
    this.#roots = roots
    this.#inventory = inventory
    for (const path of inventory.gitLinks) this.#protectPath({ path })
    for (const gitDirectory of inventory.gitDirectories) this.#protectRepository(gitDirectory)
  }

  /** All sandboxes of a task share the inventory in `taskDirectory`, so the agent's own repositories stay writable. */
  static async create(table: MountTable, roots: string[], taskDirectory: string): Promise<GitProtection> {
    const inventoryPath = join(taskDirectory, 'git-repositories.json')
    const saved = readSmallFile(inventoryPath)
    if (saved) return new GitProtection(table, roots, JSON.parse(saved) as Inventory)
    const inventory = { startedAt: Date.now(), ...(await findGitLocations(roots, BUILD_DIRECTORIES)) }
    if (inventory.gitDirectories.length > MAX_REPOSITORY_COUNT) {
      throw new Error(
        `cwd contains more than ${MAX_REPOSITORY_COUNT} git repositories; name a narrower cwd, or pass isolate: true`,
      )
    }
    mkdirSync(taskDirectory, { recursive: true, mode: 0o700 })
    writeFileSync(inventoryPath, JSON.stringify(inventory))
    return new GitProtection(table, roots, inventory)
  }

  /** Whether a config file has gained a variable that can run a command. It was writable after the host replaced it. */
  isConfigCompromised(path: string): boolean {
    const trustedText = this.#configTexts.get(path)
    return trustedText !== undefined && findSafeConfig(path, trustedText) !== undefined
  }

  /** Call when the sandbox's processes have ended. Returns the new names of the paths that it had to disable. */
  async release(): Promise<string[]> {
    for (const releasePlaceholder of this.#releasePlaceholders.splice(0)) releasePlaceholder()
    const { gitDirectories, gitLinks, startedAt } = this.#inventory
    // Git enters a repository in node_modules only if an index lists it as a submodule.
    const hasIndexChanged = gitDirectories.some(
      (directory) =>
        (lstatSync(join(directory, 'index'), { throwIfNoEntry: false })?.ctimeMs ?? 0) >= startedAt,
    )
    const current = await findGitLocations(this.#roots, hasIndexChanged ? [] : ['node_modules'])
    const scope = { roots: this.#roots, protectedGitDirectories: gitDirectories, startedAt }
    const unprotected = [...current.gitDirectories, ...current.gitLinks].filter(
      (path) => basename(path) === '.git' && !(gitLinks.includes(path) && lstatSync(path).isFile()),
    )
    return [
      ...[...this.#configTexts].flatMap(([path, text]) => quarantineConfig(path, text)),
      ...unprotected.flatMap((dotGit) => quarantineRepository(dotGit, scope)),
    ]
  }

  #protectRepository(gitDirectory: string): void {
    if (this.#table.locate(gitDirectory).mount?.kind !== 'write') return
    // A bare repository may be a tracked test fixture, so nothing is created in one.
    const isBare = !gitDirectory.split('/').includes('.git')
    const unprotected = listProtectedPaths(gitDirectory).filter((entry) => !this.#protectPath(entry, !isBare))
    if (!isBare)
      this.#releasePlaceholders.push(
        ...['commondir', 'modules'].map((name) => retainPlaceholder(join(gitDirectory, name))),
      )
    // A symlink cannot be a mount point, so only a read-only parent keeps the agent from replacing it.
    if (unprotected.some(({ path }) => isInside(path, gitDirectory))) this.#addMount('read', gitDirectory)
    else if (gitDirectory.includes('/modules/')) this.#addMount('write', gitDirectory)
  }

  /** Makes a path read-only. Returns false if the agent can still replace it. */
  #protectPath({ path, kind }: ProtectedPath, mayCreate = false): boolean {
    const { realPath = path } = resolveSymlinks(path) ?? {}
    if (this.#table.locate(realPath).mount?.kind !== 'write') return realPath === path
    if (mayCreate && kind && !existsSync(realPath)) {
      try {
        using parent = PathHandle.createDirectory(dirname(realPath))
        CREATORS[kind](`${parent.path}/${basename(realPath)}`)
      } catch {
        return false
      }
    }
    if (existsSync(realPath)) this.#addMount('read', realPath)
    if (kind === 'config') this.#configTexts.set(realPath, readSmallFile(realPath) ?? '')
    return realPath === path
  }

  #addMount(kind: 'read' | 'write', path: string): void {
    this.mounts.push({ kind, source: path, target: path })
  }
}
