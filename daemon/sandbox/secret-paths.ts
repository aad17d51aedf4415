import { expandPath } from '../../shared/home.ts'
import { getEnvName } from '../config/layers.ts'
import { getStorePath } from '../config/load.ts'
import { SECRET_KEYS, type Config } from '../config/schema.ts'

/** The store, and the secret files that the config or the daemon's environment names. Some do not exist. */
export function listConfiguredSecrets(config: Config, home: string, env = process.env): string[] {
  const paths = [
    ...['', '-wal', '-shm'].map((suffix) => getStorePath(home, config) + suffix),
    config.tlsKey,
    config.listenSocket,
    ...config.webhooks.map(({ secretFile }) => secretFile && expandPath(secretFile, home)),
    ...SECRET_KEYS.map((key) => env[`${getEnvName(key)}_FILE`]),
    env.CREDENTIALS_DIRECTORY,
  ]
  return paths.flatMap((path) => (path ? expandPath(path) : []))
}
