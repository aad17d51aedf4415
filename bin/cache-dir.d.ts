export function getCacheDirectory(env?: NodeJS.ProcessEnv): string
