import { spawn } from 'node:child_process'
import { createHash } from 'node:crypto'
import { once } from 'node:events'
import { existsSync, readFileSync } from 'node:fs'
import { copyFile, mkdir, mkdtemp, readdir, rename, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { getCacheDirectory } from '../../bin/cache-dir.js'
import { AppError, getErrno } from '../../shared/errors.ts'
import { EXIT_WITH_PARENT_FLAGS, getPnpmPath, PACKAGE_DIR, PNPM_ENV } from '../utils/package.ts'

const ASSETS_DIR = 'daemon/runtime/assets'
const PINNED_FILES = ['package.json', 'pnpm-lock.yaml']
const STAGING_PATTERN = /^staging-(\d+)-/

export interface InstallOptions {
  env?: NodeJS.ProcessEnv
  signal?: AbortSignal
  /** The package whose `PINNED_FILES` select the version. */
  packageDirectory?: string
  /** Called before the download starts. Not called if dsh is already installed. */
  onInstall?: (directory: string) => void
}

/** Returns the install directory of the pinned dsh. Its name includes a hash of `PINNED_FILES`. */
export function getInstallDirectory(env = process.env, packageDirectory = PACKAGE_DIR): string {
  const hash = createHash('sha256').update(`${process.platform}-${process.arch}`)
  for (const file of PINNED_FILES) hash.update(readFileSync(join(packageDirectory, ASSETS_DIR, file)))
  return join(getCacheDirectory(env), `dsh-${hash.digest('hex').slice(0, 12)}`)
}

/**
 * Installs the pinned dsh if it is missing, and returns the path of its entry script. Installs into a staging
 * directory and renames it atomically, so a partial installation is never visible.
 */
export async function installDsh(options: InstallOptions = {}) {
  const { env = process.env, packageDirectory = PACKAGE_DIR, signal, onInstall } = options
  const directory = getInstallDirectory(env, packageDirectory)
  const bin = join(directory, 'node_modules/@deepseek-ai/dsh/lib/bin.js')
  if (existsSync(bin)) return bin

  onInstall?.(directory)
  const cache = getCacheDirectory(env)
  await mkdir(cache, { recursive: true })
  await removeStaleStaging(cache)
  const staging = await mkdtemp(join(cache, `staging-${process.pid}-`))
  try {
    // A partially deleted installation would make the rename fail.
    if (existsSync(directory) && !existsSync(bin)) {
      await rename(directory, join(staging, 'damaged')).catch((error) => {
        if (getErrno(error) !== 'ENOENT') throw error
      })
    }
    const target = join(staging, 'dsh')
    await mkdir(target)
    for (const file of PINNED_FILES)
      await copyFile(join(packageDirectory, ASSETS_DIR, file), join(target, file))
    await runPnpmInstall(target, env, signal)
    await rename(target, directory)
  } catch (error) {
    // A concurrent installation may have finished first.
    if (!existsSync(bin)) throw error
  } finally {
    await rm(staging, { recursive: true, force: true, maxRetries: 5 })
  }
  return bin
}

async function runPnpmInstall(cwd: string, env: NodeJS.ProcessEnv, signal?: AbortSignal): Promise<void> {
  const flags = ['--frozen-lockfile', '--ignore-workspace', '--reporter=append-only', '--loglevel=error']
  const storeFlag = `--store-dir=${join(getCacheDirectory(env), 'pnpm-store')}`
  const args = [...EXIT_WITH_PARENT_FLAGS, getPnpmPath(), 'install', ...flags, storeFlag]
  const pnpm = spawn(process.execPath, args, {
    cwd,
    env: { ...env, ...PNPM_ENV },
    signal,
    stdio: ['ignore', 'pipe', 'pipe', 'ipc'],
  })
  let output = ''
  for (const stream of [pnpm.stdout, pnpm.stderr])
    stream?.setEncoding('utf8').on('data', (text) => (output += text))
  const [code] = await once(pnpm, 'close')
  if (code === 0) return
  const reason = output.trim().split('\n', 1)[0] || 'pnpm was killed'
  throw new AppError(
    'operation_failed',
    `Could not install dsh (${reason}). Check the network and npm's registry setting.`,
  )
}

/** Removes staging directories whose owner process has exited. */
async function removeStaleStaging(cache: string): Promise<void> {
  for (const name of await readdir(cache)) {
    const ownerPid = STAGING_PATTERN.exec(name)?.[1]
    if (ownerPid && !isRunning(Number(ownerPid)))
      await rm(join(cache, name), { recursive: true, force: true, maxRetries: 5 })
  }
}

function isRunning(pid: number): boolean {
  try {
    return process.kill(pid, 0)
  } catch (error) {
    return getErrno(error) === 'EPERM'
  }
}
