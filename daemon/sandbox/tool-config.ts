// The user's settings for git and package managers, as a sandbox gets them: without credentials.
import { existsSync } from 'node:fs'
import { isIPv4 } from 'node:net'
import { dirname, join, resolve } from 'node:path'
import { readSmallFile } from '../../shared/files.ts'
import { decodeGitValue, isGitInclude, parseGitConfig } from '../../shared/git-config.ts'
import { filterLines, filterToml, filterXml, filterYaml, type ConfigFilter } from './config-filters.ts'
import { stripCredentials } from './credentials.ts'
import { resolveHostPaths } from './mount-list.ts'
import { listInstallationPrefixes, splitSearchPath } from './toolchains.ts'

const MAX_INCLUDE_DEPTH = 10

export const NPM_KEYS =
  '(@[^:]+:)?registry|(https?[-_])?proxy|no[-_]?proxy|cafile|strict[-_]ssl|disturl|nodedir|ignore[-_]scripts|' +
  'legacy[-_]peer[-_]deps|save[-_](exact|prefix)|omit[-_]lockfile[-_]registry[-_]resolved|fund|audit|' +
  'update[-_]notifier|min(imum)?[-_]release[-_]age|fetch[-_][a-z_-]+|[a-z_-]+[-_]mirror'
export const PIP_KEYS =
  '(extra[-_])?index[-_]url|no[-_]index|find[-_]links|trusted[-_]host|proxy|cert|(default[-_])?timeout|retries|' +
  'constraint|break[-_]system[-_]packages|disable[-_]pip[-_]version[-_]check'
export const GO_KEYS = 'GO(PROXY|SUMDB|PRIVATE|NOPROXY|NOSUMDB|INSECURE|FLAGS|TOOLCHAIN)'
const GIT_KEY =
  /^((user|author|committer)\.(name|email)|core\.(autocrlf|eol|filemode|excludesfile|attributesfile)|init\.defaultbranch|safe\.directory|http\.(proxy|sslcainfo|sslcapath|sslverify)|url\.insteadof|filter\.(clean|smudge|process|required))$/

const matchKeys = (keys: string) => new RegExp(`^(${keys})$`, 'i')
const npmFilter = filterLines(matchKeys(`${NPM_KEYS}|ca(\\[\\])?`))
const pipFilter = filterLines(matchKeys(PIP_KEYS))
const uvFilter = filterToml(
  /^(pip\.)?(index\.(name|url|default|explicit|format)|(extra-)?index-url|index-strategy|no-index|find-links|native-tls|offline|allow-insecure-host|python-(preference|downloads|install-mirror))$/,
)
const cargoFilter = filterToml(
  /^(source\..+\.(replace-with|registry|local-registry|directory)|registries\..+\.(index|protocol)|registry\.default|http\.(proxy|cainfo|timeout|multiplexing)|net\.(retry|offline|git-fetch-with-cli))$/,
)
const condaFilter = filterYaml(
  /^((default_)?channels|channel_(alias|priority)|custom_channels\..+|proxy_servers\..+|ssl_verify)$/,
)
const mavenFilter = filterXml(
  'settings',
  /^settings\.(offline|mirrors\.mirror\.\w+|proxies\.proxy\.(id|active|protocol|host|port|nonProxyHosts)|activeProfiles\.activeProfile|profiles\.profile\.(id|activation\.activeByDefault|(repositories|pluginRepositories)\..+))$/,
)

interface ConfigFile {
  /** Relative to the home, on the host and in the sandbox. */
  path: string
  filter: ConfigFilter
  /** Gives the host's file if the environment has moved it. */
  getOverride?: (environment: Record<string, string>) => string | undefined
}

function findGlobalNpmrc(environment: Record<string, string>): string | undefined {
  const candidates = splitSearchPath(environment.PATH).map((directory) => join(directory, '../etc/npmrc'))
  return (
    environment.NPM_CONFIG_GLOBALCONFIG ?? environment.npm_config_globalconfig ?? candidates.find(existsSync)
  )
}

const CONFIG_FILES: ConfigFile[] = [
  {
    path: '.npmrc',
    filter: npmFilter,
    getOverride: (env) => env.NPM_CONFIG_USERCONFIG ?? env.npm_config_userconfig,
  },
  { path: '.config/npm/global', filter: npmFilter, getOverride: findGlobalNpmrc },
  { path: '.config/pnpm/rc', filter: npmFilter },
  {
    path: '.config/pnpm/config.yaml',
    filter: filterYaml(
      /^(registry|registries\.[^.]+|(https?P|noP|nop|p)roxy|cafile|strictSsl|ignoreScripts|minimumReleaseAge)$/,
    ),
  },
  { path: '.yarnrc', filter: npmFilter },
  {
    path: '.yarnrc.yml',
    filter: filterYaml(
      /^((npmScopes\.[^.]+\.)?npmRegistryServer|https?Proxy|(httpsCa|ca)FilePath|enableStrictSsl|unsafeHttpWhitelist|enable(Scripts|Telemetry)|nodeLinker)$/,
    ),
  },
  { path: '.pip/pip.conf', filter: pipFilter },
  { path: '.config/pip/pip.conf', filter: pipFilter, getOverride: (env) => env.PIP_CONFIG_FILE },
  { path: '.config/uv/uv.toml', filter: uvFilter, getOverride: (env) => env.UV_CONFIG_FILE },
  { path: '.condarc', filter: condaFilter },
  { path: '.cargo/config', filter: cargoFilter },
  {
    path: '.cargo/config.toml',
    filter: cargoFilter,
    getOverride: (env) => env.CARGO_HOME && join(env.CARGO_HOME, 'config.toml'),
  },
  { path: '.config/go/env', filter: filterLines(matchKeys(GO_KEYS)) },
  { path: '.m2/settings.xml', filter: mavenFilter },
]

/** The config files of an installation prefix. Those of the system have the prefix `/`. */
const INSTALLATION_CONFIG_FILES: Record<string, ConfigFilter> = {
  'etc/npmrc': npmFilter,
  'pip.conf': pipFilter,
  'etc/pip.conf': pipFilter,
  'etc/xdg/pip/pip.conf': pipFilter,
  'etc/uv/uv.toml': uvFilter,
  '.condarc': condaFilter,
  condarc: condaFilter,
  'etc/conda/.condarc': condaFilter,
  'etc/conda/condarc': condaFilter,
  'conf/settings.xml': mavenFilter,
  'etc/maven/settings.xml': mavenFilter,
}

/** Returns '' for a syntax error. The package manager fails on that file outside the sandbox too. */
function readFilteredFile(path: string, filter: ConfigFilter): string {
  const text = readText(path)
  try {
    return text && stripCredentials(filter(text))
  } catch {
    return ''
  }
}

/** Returns the filtered content of the config files of the system and of toolchains, by their real path. */
export function readInstallationConfig(
  home: string,
  environment: Record<string, string>,
  agentDirectories: string[],
): Map<string, string> {
  const files = new Map<string, string>()
  for (const prefix of ['/', ...listInstallationPrefixes(home, environment)])
    for (const [relativePath, filter] of Object.entries(INSTALLATION_CONFIG_FILES))
      for (const { realPath } of resolveHostPaths([join(prefix, relativePath)], agentDirectories))
        files.set(realPath, readFilteredFile(realPath, filter))
  return files
}

/** Returns the content of each file by its path in the sandbox's home. A file with a syntax error is omitted. */
export function readToolConfig(home: string, environment: Record<string, string>): Map<string, string> {
  const getHostPath = (path: string) =>
    join(home, path).replace(
      join(home, '.config'),
      () => environment.XDG_CONFIG_HOME || join(home, '.config'),
    )
  const files = new Map<string, string>()
  for (const { path, filter, getOverride } of CONFIG_FILES)
    files.set(path, readFilteredFile(getOverride?.(environment) || getHostPath(path), filter))

  /** An included file becomes a file of its own, so that git still evaluates the conditions of `includeIf`. */
  const addGitConfig = (path: string, hostPath: string, depth = 0): string => {
    files.set(path, '')
    const lines = parseGitConfig(readText(hostPath)).flatMap((entry) => {
      const { header, key, rawValue } = entry
      if (isGitInclude(entry) && depth < MAX_INCLUDE_DEPTH) {
        const included = resolve(
          dirname(hostPath),
          decodeGitValue(rawValue).replace(/^~/, () => home),
        )
        return `${header}\npath = ~/${addGitConfig(`.config/git/include-${files.size}`, included, depth + 1)}\n`
      }
      // The sandbox has no SSH key, so a rewrite to SSH would break public HTTPS URLs.
      const isUsable = !key.startsWith('url.') || /"(https?|file):/.test(header)
      return GIT_KEY.test(key) && isUsable ? `${header}\n${key.split('.')[1]} = ${rawValue}\n` : []
    })
    files.set(path, stripCredentials(lines.join('')))
    return path
  }
  addGitConfig('.config/git/config', getHostPath('.config/git/config'))
  addGitConfig('.gitconfig', environment.GIT_CONFIG_GLOBAL ?? getHostPath('.gitconfig'))
  for (const path of ['.config/git/ignore', '.config/git/attributes'])
    files.set(path, readText(getHostPath(path)))

  return new Map([...files].filter(([, text]) => text))
}

function readText(path: string): string {
  return (readSmallFile(path) ?? '').replace(/^\uFEFF/, '')
}

/** Finds the local paths that settings name: CA bundles, package directories and git's ignore file. */
export function findReferencedPaths(text: string, home: string): string[] {
  const setting =
    /(?:ca_?(?:file|info|path|bundle|certs)\w*|cert(?:_file|_dir)?|find[-_]links|constraint|nodedir|(?:excludes|attributes)file|^directory|local-registry)"?\s*[=: ][\s[]*["']?(~?\/[^\n"']*)|file:\/\/(\/[^\s"'<,|]*)/gim
  return [...text.matchAll(setting)].map(([, path, urlPath]) =>
    resolve((path ?? urlPath ?? '').trim().replace(/^~/, () => home)),
  )
}

/** Finds the proxies and registries that settings name by `localhost` or an IPv4 address. */
export function findEndpoints(text: string): { address: string; port: number }[] {
  const address = String.raw`(localhost|\d{1,3}(?:\.\d{1,3}){3})`
  const patterns = [
    new RegExp(String.raw`(?:(\w+):\/\/|(?<!no_?)proxy\s*=\s*)${address}(?::(\d+))?(?![\w.-])`, 'gi'),
    new RegExp(String.raw`()<host>${address}</host>\s*<port>(\d+)`, 'g'),
  ]
  return patterns
    .flatMap((pattern) => [...text.matchAll(pattern)])
    .map(([, scheme, host = '', port]) => ({
      address: host.toLowerCase() === 'localhost' ? '127.0.0.1' : host,
      port: Number(port ?? (scheme === 'https' ? 443 : 80)),
    }))
    .filter(({ address: ip, port }) => isIPv4(ip) && port > 0 && port < 65_535)
}
