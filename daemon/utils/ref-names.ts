/** The rules of `git check-ref-format`. A leading `-` is also rejected, since git would parse it as an option. */
// oxlint-disable-next-line no-control-regex
const INVALID_REF_NAME = /^-|^@$|[\0- \x7f~^:?*[\\]|\.\.|@\{|(^|\/)(\.|\/|$)|\.lock(\/|$)|\.$/

export const isValidRefName = (name: string) => !INVALID_REF_NAME.test(name)

export const isValidBranchName = (name: string) => isValidRefName(name) && !/^HEAD$|^refs\//.test(name)
