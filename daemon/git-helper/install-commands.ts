// Recognises the `setup` commands whose result depends only on a lockfile and manifests.
import { basename, dirname } from 'node:path'
import { readSmallFile } from '../../shared/files.ts'
import { isInside } from '../../shared/paths.ts'
import { parseManifest } from './manifest.ts'

const FLAG = String.raw`--(frozen-lockfile|immutable|ignore-scripts|prefer-offline|offline|no-audit|no-fund|no-progress|silent|quiet|legacy-peer-deps|non-interactive|prod(uction)?|(omit|include|loglevel)=\w+)`
const LOCKFILES: [command: RegExp, names: string[]][] = [
  [new RegExp(`^npm (ci|clean-install|install|i)( ${FLAG})*$`), ['package-lock.json', 'npm-shrinkwrap.json']],
  [new RegExp(`^(corepack )?pnpm (install|i)( ${FLAG})*$`), ['pnpm-lock.yaml']],
  [new RegExp(`^(corepack )?yarn( install)?( ${FLAG})*$`), ['yarn.lock']],
]
const INSTALL_SCRIPT = /^((pre|post)?(install|prepare|dependencies)|prepublish|pnpm:devPreinstall)$/
/** These run code of the project during an install. */
const INSTALL_HOOK_FILE = /^(binding\.gyp|\.pnpmfile\.[cm]?js)$/
/** A dependency on a directory is copied or built by some package managers. An archive is part of the key. */
const LOCAL_DEPENDENCY =
  /"(file:|link:|portal:|\.{1,2}\/)(?![^"]*\.(tgz|tar\.gz)")|"(file:)?(\.\.\/|\/)|"injected"/

/** The files that an install reads. The install script of Prisma's client reads the project's schema. */
export const INSTALL_INPUT_FILE =
  /(^|\/)(package(-lock)?\.json|npm-shrinkwrap\.json|pnpm-(lock|workspace)\.yaml|yarn\.lock|\.npmrc|\.yarnrc(\.yml)?|\.yarn\/.*|\.nvmrc|\.node-version|\.tool-versions|\.?mise\.toml|binding\.gyp|\.pnpmfile\.[cm]?js|[^/]*\.(tgz|tar\.gz|patch|prisma))$/

/** `inputPaths` are the project's files that match `INSTALL_INPUT_FILE`. */
export function isCacheableInstall(command: string, workdir: string, inputPaths: string[]): boolean {
  const normalisedCommand = command.trim().replace(/[ \t]+/g, ' ')
  const lockfileNames = LOCKFILES.find(([pattern]) => pattern.test(normalisedCommand))?.[1] ?? []
  const hasLockfile = inputPaths.some(
    (path) => lockfileNames.includes(basename(path)) && isInside(workdir, dirname(path)),
  )
  return hasLockfile && !inputPaths.some(dependsOnSourceFiles)
}

function dependsOnSourceFiles(path: string): boolean {
  if (basename(path) === 'pnpm-workspace.yaml')
    return /injectWorkspacePackages/.test(readSmallFile(path) ?? '')
  if (basename(path) !== 'package.json') return INSTALL_HOOK_FILE.test(basename(path))
  const manifest = parseManifest(readSmallFile(path) ?? '')
  if (!manifest) return true
  const dependencies = Object.entries(manifest).filter(([key]) =>
    /ependencies|overrides|resolutions|^pnpm$/.test(key),
  )
  return (
    Object.keys(manifest.scripts ?? {}).some((name) => INSTALL_SCRIPT.test(name)) ||
    LOCAL_DEPENDENCY.test(JSON.stringify(dependencies))
  )
}
