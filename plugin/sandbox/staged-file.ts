import { randomUUID } from 'node:crypto'
import { lstatSync, mkdirSync, rmSync, symlinkSync } from 'node:fs'
import { open, readFile, rename, rm, stat } from 'node:fs/promises'
import { basename, dirname, join } from 'node:path'
import { PathHandle } from './path-handle.ts'

/** A symlink to the file at `hostPath`, outside the agent's view, which dsh can replace or delete. */
export class StagedFile {
  /** Does not exist if the file at `hostPath` does not. */
  readonly path: string
  readonly #hostPath: string
  readonly #current: PathHandle | undefined

  constructor(hostPath: string, stagingDirectory: string) {
    mkdirSync(stagingDirectory, { recursive: true })
    this.path = join(stagingDirectory, randomUUID())
    this.#hostPath = hostPath
    this.#current = PathHandle.open(hostPath)
    try {
      if (this.#current) symlinkSync(this.#current.path, this.path)
    } catch (error) {
      this.release()
      throw error
    }
  }

  /** Applies the replacement or deletion of the symlink to `hostPath`. */
  async publish(): Promise<void> {
    const stats = lstatSync(this.path, { throwIfNoEntry: false })
    if (stats?.isFile()) await publishFile(this.path, this.#hostPath)
    else if (!stats && this.#current) await deleteFile(this.#hostPath)
  }

  release(): void {
    this.#current?.[Symbol.dispose]()
    rmSync(this.path, { force: true })
  }
}

async function deleteFile(hostPath: string): Promise<void> {
  using directory = PathHandle.open(dirname(hostPath))
  if (!directory) throw new Error(`Cannot delete ${basename(hostPath)}: its directory was replaced.`)
  await rm(`${directory.path}/${basename(hostPath)}`, { force: true })
}

/** Replaces `hostPath` atomically with a copy of `stagedPath`. */
async function publishFile(stagedPath: string, hostPath: string): Promise<void> {
  using directory = PathHandle.createDirectory(dirname(hostPath))
  const temporaryPath = `${directory.path}/.${randomUUID()}.tmp`
  try {
    await using file = await open(temporaryPath, 'wx', 0o600)
    await file.writeFile(await readFile(stagedPath))
    await file.chmod((await stat(stagedPath)).mode)
    await file.sync()
    await rename(temporaryPath, `${directory.path}/${basename(hostPath)}`)
  } catch (cause) {
    await rm(temporaryPath, { force: true })
    throw new Error(`Cannot write ${basename(hostPath)} (${(cause as NodeJS.ErrnoException).code}).`, {
      cause,
    })
  }
}
