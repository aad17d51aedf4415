import { stripCredentials } from './credentials.ts'
import { GO_KEYS, NPM_KEYS, PIP_KEYS } from './tool-config.ts'
import { TOOLCHAIN_VARIABLES } from './toolchains.ts'

/** The variables that a sandbox gets without `sandboxEnv`. Any other can be a secret, such as `DATABASE_URL`. */
const ALLOWED_VARIABLE = new RegExp(
  `^(${[
    ['USER', 'LOGNAME', 'SHELL', 'TERM', 'TZ', 'LANG', 'LANGUAGE', 'LC_[A-Z]+', 'CI'],
    ['LD_LIBRARY_PATH', 'LIBRARY_PATH', 'CPATH', 'PKG_CONFIG_PATH', 'CC', 'CXX', '(C|CPP|CXX|LD|RUST)FLAGS'],
    ...TOOLCHAIN_VARIABLES,
    ['PYENV_VERSION', 'CONDA_DEFAULT_ENV', 'RUSTUP_(TOOLCHAIN|AUTO_INSTALL|DIST_SERVER)', 'RUST_BACKTRACE'],
    ['PYTHON(UNBUFFERED|DONTWRITEBYTECODE|UTF8)', 'COREPACK_(NPM_REGISTRY|INTEGRITY_KEYS|ENABLE_[A-Z_]+)'],
    ['(HTTPS?|ALL|NO|FTP)_PROXY', 'NODE_USE_ENV_PROXY', 'SSL_CERT_(FILE|DIR)', 'NODE_EXTRA_CA_CERTS'],
    ['(REQUESTS|CURL)_CA_BUNDLE', 'GIT_SSL_CA(INFO|PATH)', 'CARGO_HTTP_(CAINFO|PROXY)', 'CARGO_NET_OFFLINE'],
    ['GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL)', 'EMAIL', 'CARGO_REGISTRIES_\\w+_INDEX'],
    [`p?npm_config_(${NPM_KEYS})`, 'YARN_(REGISTRY|NPM_REGISTRY_SERVER)', `PIP_(${PIP_KEYS})`, GO_KEYS],
    'UV_((DEFAULT_)?INDEX|(EXTRA_)?INDEX_URL|FIND_LINKS|NATIVE_TLS|OFFLINE|PYTHON_DOWNLOADS)',
  ]
    .flat()
    .join('|')})$`,
  'i',
)

export function filterEnvironment(environment: Record<string, string>): Record<string, string> {
  return Object.fromEntries(
    Object.entries(environment)
      .filter(([name]) => ALLOWED_VARIABLE.test(name))
      .map(([name, value]) => [name, stripCredentials(value)]),
  )
}
