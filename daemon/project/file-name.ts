import { basename } from 'node:path'

export const PROJECT_FILE_NAME = '.dsh-sidecar.yml'

/** Also true below the working directory, where the file configures the tasks of that subdirectory. */
export const isProjectFile = (path: string) => basename(path) === PROJECT_FILE_NAME
